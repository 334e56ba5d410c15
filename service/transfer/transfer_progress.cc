#include "service/transfer/transfer_progress.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/text.h"

namespace attnprep::service {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr size_t kRemembered = 4096;

}  // namespace

absl::Status TransferProgress::CheckName(const std::string& transfer) {
  if (!transfer.empty() && transfer.size() <= kMaxNameBytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("transfer has ", transfer.size(), " bytes, but must have 1 to ", kMaxNameBytes));
}

bool TransferProgress::Progress::Importing() const {
  return std::ranges::any_of(senders, [](const auto& entry) { return entry.second.importing; });
}

uint64_t TransferProgress::Progress::Layers() const {
  uint64_t layers = senders.empty() ? 0 : std::numeric_limits<uint64_t>::max();
  for (const auto& [id, sender] : senders) layers = std::min(layers, sender.layers);
  return layers;
}

absl::Status TransferProgress::Progress::Failure() const {
  absl::Status status;
  for (const auto& [id, sender] : senders) status.Update(sender.status);
  return status;
}

TransferProgress::Progress& TransferProgress::Touch(const std::string& transfer) {
  if (const auto it = transfers_.find(transfer); it != transfers_.end()) return it->second;
  for (size_t tries = order_.size(); order_.size() >= kRemembered && tries > 0; --tries) {
    std::string oldest = std::move(order_.front());
    order_.pop_front();
    if (transfers_[oldest].Importing()) {
      order_.push_back(std::move(oldest));
    } else {
      transfers_.erase(oldest);
    }
  }
  order_.push_back(transfer);
  return transfers_[transfer] = {.round = ++serial_};
}

void TransferProgress::BeginRound(Progress& progress) {
  // An imported sequence stays until Identify, since the new import may only be that one again.
  std::erase_if(progress.senders, [](const auto& entry) {
    return entry.second.sequence == 0 || !entry.second.status.ok();
  });
  progress.round = ++serial_;
  progress.waited = 0;
  progress.failure_reported = false;
}

absl::StatusOr<uint64_t> TransferProgress::Join(const std::string& transfer,
                                                const std::string& pages) {
  const absl::MutexLock lock(mutex_);
  changed_.SignalAll();
  Progress& progress = Touch(transfer);
  const bool first = !progress.Importing();
  if (first) BeginRound(progress);
  for (auto it = progress.senders.begin(); !pages.empty() && it != progress.senders.end(); ++it) {
    if (it->second.pages != pages) continue;
    // Were both to write, the failure of one would wipe the other's pages.
    if (it->second.importing) {
      return absl::AlreadyExistsError(
          absl::StrCat("transfer ", Quoted(transfer), " is still filling these pages"));
    }
    progress.senders.erase(it);
    break;
  }
  progress.senders[++serial_] = {.importing = true, .first = first, .pages = pages};
  return serial_;
}

void TransferProgress::Identify(const std::string& transfer, uint64_t sender, uint64_t sequence) {
  const absl::MutexLock lock(mutex_);
  changed_.SignalAll();
  Progress& progress = Touch(transfer);
  progress.senders[sender].sequence = sequence;
  std::erase_if(progress.senders, [&](const auto& entry) {
    return entry.first != kExternal && entry.first < progress.round;
  });
}

void TransferProgress::Signal(const std::string& transfer, uint64_t sender, uint32_t layer) {
  const absl::MutexLock lock(mutex_);
  changed_.SignalAll();
  Progress& progress = Touch(transfer);
  // A transfer engine announces no beginning, but goes back to a layer that it has delivered.
  const bool again = progress.Layers() > std::max(last_layer_, layer) || !progress.Failure().ok();
  if (sender == kExternal && again && !progress.Importing()) {
    progress.senders.clear();
    BeginRound(progress);
  }
  Sender& from = progress.senders[sender];
  from.layers = std::max(from.layers, uint64_t{layer} + 1);
  if (layer == kAllLayers) from.importing = false;
}

void TransferProgress::Fail(const std::string& transfer, uint64_t sender, const absl::Status& why) {
  const absl::MutexLock lock(mutex_);
  changed_.SignalAll();
  Progress& progress = Touch(transfer);
  Sender& from = progress.senders[sender];
  // A sequence's import fails only the round that it began. Its own sequence is gone, which its
  // engine learns at the commit.
  if (from.importing && from.pages.empty() && !from.first && progress.senders.size() > 1) {
    progress.senders.erase(sender);
    return;
  }
  if (sender == kExternal && !progress.Importing()) BeginRound(progress);
  progress.senders[sender].importing = false;
  progress.senders[sender].status =
      absl::AbortedError(absl::StrCat("transfer ", Quoted(transfer), " failed: ", why.message()));
  progress.failure_reported = false;
}

void TransferProgress::Leave(const std::string& transfer, uint64_t sender,
                             const absl::Status& why) {
  {
    const absl::MutexLock lock(mutex_);
    changed_.SignalAll();
    Progress& progress = Touch(transfer);
    if (progress.senders.size() > 1 && progress.senders.erase(sender) > 0) return;
  }
  Fail(transfer, sender, why);
}

bool TransferProgress::Spent(const Progress& progress, uint32_t layer) const {
  if (progress.Importing()) return false;
  if (!progress.Failure().ok()) return progress.failure_reported;
  // A sequence vouches for its transfer while it lives. Pages may have been handed out again.
  return progress.waited > std::max(last_layer_, layer) &&
         std::ranges::none_of(progress.senders,
                              [](const auto& entry) { return entry.second.sequence != 0; });
}

absl::Status TransferProgress::Wait(const std::string& transfer, uint32_t layer,
                                    absl::Duration timeout,
                                    absl::FunctionRef<bool(uint64_t)> exists, CallerCheck check) {
  uint64_t spent_round = 0;
  {
    const absl::MutexLock lock(mutex_);
    if (const auto it = transfers_.find(transfer); it != transfers_.end()) {
      std::erase_if(it->second.senders, [&](const auto& entry) {
        const Sender& sender = entry.second;
        return sender.sequence != 0 && !sender.importing && sender.status.ok() &&
               !exists(sender.sequence);
      });
      if (Spent(it->second, layer)) spent_round = it->second.round;
    }
  }
  const auto settled = [&] {
    mutex_.AssertReaderHeld();
    const auto it = transfers_.find(transfer);
    return it != transfers_.end() && it->second.round > spent_round &&
           (it->second.Layers() > layer || !it->second.Failure().ok());
  };
  const absl::Time deadline = absl::Now() + timeout;
  do {
    ABSL_RETURN_IF_ERROR(check());
    const absl::MutexLock lock(mutex_);
    if (!settled())
      changed_.WaitWithDeadline(&mutex_, std::min(deadline, absl::Now() + kLongestCallerPoll));
    if (settled()) {
      Progress& progress = transfers_[transfer];
      progress.waited = std::max(progress.waited, uint64_t{layer} + 1);
      progress.failure_reported = !progress.Failure().ok();
      return progress.Failure();
    }
  } while (absl::Now() < deadline);
  return absl::DeadlineExceededError(absl::StrCat(
      "layer ", layer, " of transfer ", Quoted(transfer), " has not arrived after ",
      absl::FormatDuration(timeout),
      spent_round != 0 ? "; earlier waits have had the end of the last one of this name" : ""));
}

}  // namespace attnprep::service
