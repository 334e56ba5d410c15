#include "service/sequences/weights_record.h"

#include <algorithm>
#include <utility>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "attnprep/v1/journal.pb.h"
#include "base/text.h"
#include "runtime/tensor.h"
#include "service/model/model.h"

namespace attnprep::service {
namespace {

constexpr size_t kMaxIdBytes = 256;

// As CacheStore leaves a new cache's weights.
bool IsUnset(std::string_view bytes) {
  return bytes.find_first_not_of('\xFF') == std::string_view::npos;
}

using Checksums = std::map<std::string, uint32_t>;

Checksums ByName(const v1::WeightsIdentity& identity) {
  Checksums checksums;
  for (const v1::WeightChecksum& one : identity.checksums()) checksums[one.name()] = one.crc32c();
  return checksums;
}

// The first part in which two identities differ. Empty if there is none.
std::string Conflict(const v1::WeightsIdentity& made_by, const v1::WeightsIdentity& now) {
  if (!made_by.id().empty() && !now.id().empty() && made_by.id() != now.id()) {
    return absl::StrCat("their id is ", Quoted(made_by.id()), " and not ", Quoted(now.id()));
  }
  const Checksums known = ByName(made_by);
  for (const v1::WeightChecksum& one : now.checksums()) {
    const auto it = known.find(one.name());
    if (it != known.end() && it->second != one.crc32c()) return Quoted(one.name()) + " differs";
  }
  return "";
}

// Adds the parts that only `more` knows.
void Learn(const v1::WeightsIdentity& more, v1::WeightsIdentity& identity) {
  if (identity.id().empty()) identity.set_id(more.id());
  Checksums all = ByName(identity);
  all.merge(ByName(more));
  identity.clear_checksums();
  for (const auto& [name, crc32c] : all) {
    v1::WeightChecksum& one = *identity.add_checksums();
    one.set_name(name);
    one.set_crc32c(crc32c);
  }
}

}  // namespace

std::string StoredWeightName(const v1::ModelSpec& spec, const v1::Layer& layer,
                             std::string_view weight) {
  const bool by_member = spec.ape_by_member() && layer.ratio() == 4 && weight.ends_with("ape");
  return absl::StrCat(LayerName(layer, weight), by_member ? "_by_member" : "");
}

v1::WeightsIdentity IdentityOf(const WeightValues& values) {
  v1::WeightsIdentity identity;
  for (const auto& [name, bytes] : values) {
    if (IsUnset(bytes)) continue;
    v1::WeightChecksum& one = *identity.add_checksums();
    one.set_name(name);
    one.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
  }
  return identity;
}

WeightsRecord::WeightsRecord(const Cache& cache, runtime::Stream& stream, ManagedCache* managed)
    : cache_(cache), stream_(stream), managed_(managed) {
  if (cache.model() == nullptr) return;
  for (const v1::Layer& layer : cache.model()->layers()) {
    for (const std::string& weight : layer.weights()) {
      const v1::Tensor& tensor = cache.tensors().at(LayerName(layer, weight));
      places_[StoredWeightName(cache.model()->spec(), layer, weight)] = cache.slab().subspan(
          tensor.offset(), *runtime::DenseBytes(tensor.dtype(), tensor.shape()));
    }
  }
}

absl::StatusOr<WeightValues> WeightsRecord::Read() const {
  WeightValues values;
  if (places_.empty()) return values;
  // They lie side by side, and one copy is faster than hundreds.
  std::byte* begin = cache_.slab().data() + cache_.slab().size();
  std::byte* end = cache_.slab().data();
  for (const auto& [name, place] : places_) {
    begin = std::min(begin, place.data());
    end = std::max(end, place.data() + place.size());
  }
  std::string all(end - begin, '\0');
  ABSL_RETURN_IF_ERROR(stream_.Copy(all.data(), begin, all.size()));
  ABSL_RETURN_IF_ERROR(stream_.Synchronize());
  for (const auto& [name, place] : places_) {
    const std::string_view bytes = std::string_view(all).substr(place.data() - begin, place.size());
    if (!IsUnset(bytes)) values[name] = bytes;
  }
  return values;
}

absl::Status WeightsRecord::Restore(const WeightValues& values,
                                    const v1::WeightsIdentity& made_by) {
  ABSL_ASSIGN_OR_RETURN(const WeightValues set, Read());
  for (const auto& [name, bytes] : values) {
    const auto place = places_.find(name);
    if (place == places_.end() || place->second.size() != bytes.size() || set.contains(name) ||
        !Conflict(made_by, IdentityOf({{name, bytes}})).empty()) {
      continue;
    }
    ABSL_RETURN_IF_ERROR(stream_.Copy(place->second.data(), bytes.data(), bytes.size()));
  }
  Doubt();
  return stream_.Synchronize();
}

absl::Status WeightsRecord::Adopt() {
  if (cache_.kept() == nullptr) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto records,
                        cache_.kept()->journal(KeptCache::Section::kWeights).Read());
  if (records.empty()) return absl::OkStatus();
  v1::JournalWeights saved;
  if (!saved.ParseFromString(records[0])) return absl::DataLossError("its weights are damaged");
  const absl::MutexLock lock(mutex_);
  kept_ = records[0];
  declared_ = saved.declared();
  record_ = saved.record();
  binding_ = true;  // Any rows were made after the record was last written.
  return absl::OkStatus();
}

void WeightsRecord::Keep() {
  if (cache_.kept() == nullptr) return;
  v1::JournalWeights saved;
  saved.set_declared(declared_);
  *saved.mutable_record() = record_;
  std::string bytes = saved.SerializeAsString();
  if (bytes == kept_) return;
  kept_ = std::move(bytes);
  cache_.kept()->journal(KeptCache::Section::kWeights).Reset(kept_);
}

bool WeightsRecord::Holds() const {
  return !admitted_.expired() ||
         (managed_ != nullptr &&
          managed_->WithTable([](const SequenceTable& table) { return table.HasRows(); }));
}

absl::Status WeightsRecord::Allow(const v1::WeightsIdentity& weights) {
  const std::string conflict = Conflict(record_, weights);
  if (conflict.empty()) return absl::OkStatus();
  const auto forget = [](SequenceTable& table) {
    if (!table.HasTokens()) table.ForgetPrefixes();
    return !table.HasRows();
  };
  if (admitted_.expired() && managed_ != nullptr && managed_->WithTable(forget)) {
    record_.Clear();
    binding_ = false;
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the sequences of cache ", Quoted(cache_.name()), " were made by other weights: ", conflict,
      ". Release them, or call DeclareWeights with keep_sequences"));
}

absl::Status WeightsRecord::Refresh() {
  const bool holds = Holds();
  const uint64_t times_opened = cache_.times_opened();
  if (std::exchange(times_opened_, times_opened) != times_opened || !holds) trusted_ = false;
  if (trusted_) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const WeightValues values, Read());
  v1::WeightsIdentity now = IdentityOf(values);
  now.set_id(declared_);
  if (!holds || !binding_) record_.Clear();
  binding_ = holds;
  ABSL_RETURN_IF_ERROR(Allow(now));
  Learn(now, record_);
  Keep();
  return absl::OkStatus();
}

absl::Status WeightsRecord::Declare(const std::string& id, bool keep_sequences) {
  if (id.size() > kMaxIdBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("id has ", id.size(), " bytes, but the limit is ", kMaxIdBytes));
  }
  v1::WeightsIdentity named;
  named.set_id(id);
  const absl::MutexLock lock(mutex_);
  if (keep_sequences && managed_ != nullptr) {
    managed_->WithTable([](SequenceTable& table) { table.ForgetPrefixes(/*for_good=*/true); });
  }
  if (keep_sequences || !Holds()) binding_ = false;
  if (!binding_) record_.Clear();
  ABSL_RETURN_IF_ERROR(Allow(named));
  Learn(named, record_);
  declared_ = id;
  Keep();
  trusted_ = false;
  return absl::OkStatus();
}

absl::Status WeightsRecord::CheckWrite(std::span<const std::byte> to, std::string_view data) {
  const std::byte* end = to.data() + to.size();
  bool touched = false;
  WeightValues written;  // A write to a part of a weight is left to the next Check.
  for (const auto& [name, place] : places_) {
    const std::byte* place_end = place.data() + place.size();
    touched |= place.data() < end && to.data() < place_end;
    if (place.data() >= to.data() && place_end <= end) {
      written[name] = data.substr(place.data() - to.data(), place.size());
    }
  }
  if (!touched) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  trusted_ = false;
  if (!binding_ || !Holds()) return absl::OkStatus();
  return Allow(IdentityOf(written));
}

void WeightsRecord::Doubt() {
  const absl::MutexLock lock(mutex_);
  trusted_ = false;
}

absl::Status WeightsRecord::Check() {
  const absl::MutexLock lock(mutex_);
  return Refresh();
}

void WeightsRecord::Committed() {
  const absl::MutexLock lock(mutex_);
  trusted_ = Refresh().ok() && binding_;
}

absl::StatusOr<v1::WeightsIdentity> WeightsRecord::Identity() {
  const absl::MutexLock lock(mutex_);
  if (!Holds()) {
    ABSL_RETURN_IF_ERROR(Refresh());
  }
  return record_;
}

absl::StatusOr<WeightsRecord::Admission> WeightsRecord::Admit(const v1::WeightsIdentity& made_by) {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(Refresh());
  if (const std::string conflict = Conflict(made_by, record_); !conflict.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("the rows were made by other weights than cache ", Quoted(cache_.name()),
                     " has: ", conflict));
  }
  // The service does not know what an engine's own pages hold.
  if (cache_.model() == nullptr || !cache_.model()->spec().managed()) return nullptr;
  v1::WeightsIdentity relevant;
  relevant.set_id(made_by.id());
  for (const v1::WeightChecksum& one : made_by.checksums()) {
    if (places_.contains(one.name())) *relevant.add_checksums() = one;
  }
  Learn(relevant, record_);
  Keep();
  binding_ = true;
  Admission admission = admitted_.lock();
  if (admission == nullptr) admitted_ = admission = std::make_shared<const bool>();
  return admission;
}

}  // namespace attnprep::service
