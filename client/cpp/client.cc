#include "client/cpp/client.h"

#include <array>
#include <utility>

#include "base/descriptor.h"

namespace attnprep {
namespace {

using Stub = v1::AttnPrepService::Stub;

}  // namespace

absl::StatusOr<std::shared_ptr<Client>> Client::Connect(const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(auto reconnector, Reconnector::Connect(options));
  return std::shared_ptr<Client>(new Client(std::move(reconnector)));
}

void Client::Release(absl::Span<const uint64_t> ids) {
  if (const auto connection = reconnector_->Forget(ids)) connection->Release(ids);
}

absl::StatusOr<Region> Client::Map(const v1::Region& region, bool unregisters) {
  struct Owner {
    ~Owner() {
      mapping.reset();
      if (!unregisters) {
        client->Release({id});
      } else if (const auto connection = client->reconnector_->Forget({id})) {
        connection->Unregister(id);
      }
    }
    std::shared_ptr<Client> client;
    uint64_t id;
    bool unregisters;
    std::shared_ptr<runtime::Memory> mapping;
  };
  const auto owner = std::make_shared<Owner>(shared_from_this(), region.id(), unregisters);
  if (region.handle().has_durable()) {
    const v1::DurableMemory& durable = region.handle().durable();
    ABSL_ASSIGN_OR_RETURN(const Descriptor file,
                          FetchDescriptor(options().address, durable.name()));
    ABSL_ASSIGN_OR_RETURN(owner->mapping, device().MapDurable(file.get(), durable.bytes()));
  } else if (region.has_handle()) {
    ABSL_ASSIGN_OR_RETURN(owner->mapping, device().Import(region.handle()));
  }
  Region result;
  result.id_ = region.id();
  result.owner_ = owner;
  if (owner->mapping != nullptr) result.bytes_ = owner->mapping->bytes().first(region.bytes());
  return result;
}

absl::StatusOr<Cache> Client::Map(const Connection& connection, v1::Cache cache) {
  Cache result;
  ABSL_ASSIGN_OR_RETURN(result.slab_, Map(cache.region()));
  if (cache.info().durable()) {
    v1::OpenCacheRequest again;
    again.set_name(cache.info().name());
    *again.mutable_earlier() = cache.region();
    ABSL_RETURN_IF_ERROR(reconnector_->Keep(connection, cache.region().id(), std::move(again)));
  }
  result.cache_ = std::make_shared<const v1::Cache>(std::move(cache));
  return result;
}

absl::StatusOr<Region> Client::Allocate(uint64_t bytes) {
  v1::AllocateRegionRequest request;
  request.set_bytes(bytes);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::AllocateRegion, request));
  return Map(response.region());
}

absl::StatusOr<Region> Client::Share(const v1::MemoryHandle& handle, std::byte* start) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  v1::RegisterRegionRequest request;
  *request.mutable_handle() = handle;
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        connection->Call(*stub_, &Stub::RegisterRegion, request));
  // Shared host memory may be unmapped in any order.
  ABSL_ASSIGN_OR_RETURN(Region region, Map(response.region(), handle.has_cuda_ipc()));
  region.bytes_ = {start, response.region().bytes()};
  request.set_earlier_id(region.id());
  ABSL_RETURN_IF_ERROR(reconnector_->Keep(*connection, region.id(), std::move(request)));
  return region;
}

absl::StatusOr<Region> Client::Register(const void* address) {
  ABSL_ASSIGN_OR_RETURN(const auto exported, device().ExportAllocation(address));
  return Share(exported.handle, exported.start);
}

absl::StatusOr<Region> Client::RegisterHost(std::shared_ptr<runtime::Memory> memory) {
  ABSL_ASSIGN_OR_RETURN(Region region, Share(memory->handle(), memory->bytes().data()));
  region.bytes_ = memory->bytes();
  region.owner_ = std::make_shared<std::array<std::shared_ptr<void>, 2>>(
      std::array<std::shared_ptr<void>, 2>{std::move(memory), region.owner_});
  return region;
}

absl::StatusOr<Cache> Client::CreateCache(std::string_view name, const v1::CacheLayout& layout) {
  v1::CreateCacheRequest request;
  request.set_name(name);
  *request.mutable_layout() = layout;
  return CreateCache(std::move(request));
}

absl::StatusOr<Cache> Client::CreateCache(v1::CreateCacheRequest request) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  ABSL_ASSIGN_OR_RETURN(auto response, connection->Call(*stub_, &Stub::CreateCache, request));
  return Map(*connection, std::move(*response.mutable_cache()));
}

absl::StatusOr<Cache> Client::OpenCache(std::string_view name) {
  v1::OpenCacheRequest request;
  request.set_name(name);
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  ABSL_ASSIGN_OR_RETURN(auto response, connection->Call(*stub_, &Stub::OpenCache, request));
  return Map(*connection, std::move(*response.mutable_cache()));
}

absl::StatusOr<std::vector<v1::CacheInfo>> Client::ListCaches() {
  v1::ListCachesRequest request;
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(*stub_, &Stub::ListCaches, request));
  return std::vector(response.caches().begin(), response.caches().end());
}

absl::Status Client::DeleteCache(std::string_view name) {
  v1::DeleteCacheRequest request;
  request.set_name(name);
  return Call(*stub_, &Stub::DeleteCache, request).status();
}

absl::StatusOr<Results> Client::Run(v1::RunRequest& call, CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(Results results, Submit(call, stream));
  ABSL_RETURN_IF_ERROR(results.WaitOn(stream));
  return results;
}

absl::StatusOr<Results> Client::Submit(v1::RunRequest& call, CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(auto connection, Live());
  ABSL_ASSIGN_OR_RETURN(v1::Fence ready, connection->Signal(stream));
  *call.add_after() = std::move(ready);
  const v1::Reply reply = call.reply();
  call.set_reply(v1::REPLY_QUEUED);
  absl::StatusOr<v1::RunResponse> response = connection->Send(call);
  call.set_reply(reply);
  call.mutable_after()->RemoveLast();
  ABSL_RETURN_IF_ERROR(response.status());
  return Results(std::move(connection), *std::move(response));
}

absl::StatusOr<Results> Client::Send(v1::RunRequest& call) {
  ABSL_ASSIGN_OR_RETURN(auto connection, Live());
  ABSL_ASSIGN_OR_RETURN(v1::RunResponse response, connection->Send(call));
  return Results(std::move(connection), std::move(response));
}

absl::Status Client::Write(const v1::Tensor& tensor, std::string_view data) {
  v1::WriteTensorRequest request;
  *request.mutable_tensor() = tensor;
  request.set_data(data);
  return Call(*stub_, &Stub::WriteTensor, request).status();
}

absl::StatusOr<std::string> Client::Read(const v1::Tensor& tensor) {
  v1::ReadTensorRequest request;
  *request.mutable_tensor() = tensor;
  ABSL_ASSIGN_OR_RETURN(auto response, Call(*stub_, &Stub::ReadTensor, request));
  return std::move(*response.mutable_data());
}

absl::StatusOr<v1::Fence> Client::Signal(CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  return connection->Signal(stream);
}

absl::Status Client::Wait(const v1::Fence& fence, CUstream_st* stream) {
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  return connection->Wait(fence, stream);
}

absl::Status Client::Synchronize(CUstream_st* stream) {
  ABSL_RETURN_IF_ERROR(device().BorrowStream(stream)->Synchronize());
  return status();
}

absl::Status Client::Flush() {
  ABSL_ASSIGN_OR_RETURN(const auto connection, Live());
  return connection->Flush();
}

uint64_t* Client::timelines() const {
  const auto connection = reconnector_->current();
  return connection == nullptr ? nullptr : connection->timelines();
}

std::span<std::byte> Client::workspace() const {
  const auto connection = reconnector_->current();
  return connection == nullptr ? std::span<std::byte>() : connection->workspace();
}

std::byte* Client::Locate(const v1::Output& output) const {
  const auto connection = reconnector_->current();
  return connection == nullptr ? nullptr : connection->Locate(output);
}

}  // namespace attnprep
