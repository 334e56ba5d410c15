// Refuses a request that would take far more memory parsed than it took to send. Every generated
// stub includes this, so it covers all RPCs, and it acts before gRPC parses.
#ifndef ATTNPREP_PROTO_BOUNDED_PARSE_H_
#define ATTNPREP_PROTO_BOUNDED_PARSE_H_

#include <cstdint>
#include <type_traits>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/message.h"
#include "grpcpp/impl/proto_utils.h"

namespace attnprep::bounded_parse {

// What a request may take besides the bytes of its strings.
inline constexpr int64_t kBudgetBytes = 64 << 20;
// About what protobuf allocates for an empty message, and for any other field.
inline constexpr int64_t kMessageBytes = 256;
inline constexpr int64_t kFieldBytes = 16;
inline constexpr int64_t kStringBytes = 64;

// Takes a message's cost from `budget`. False if that runs out, or the message is malformed.
inline bool Charge(google::protobuf::io::CodedInputStream& in,
                   const google::protobuf::Descriptor& type, int64_t& budget) {
  using google::protobuf::FieldDescriptor;
  enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
  for (uint32_t tag = 0; budget >= 0 && (tag = in.ReadTag()) != 0;) {
    const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
    const uint32_t wire = tag & 7;
    uint64_t value = 0;
    int bytes = wire == kFixed64 ? 8 : 4;
    if (wire != kDelimited) {
      budget -= kFieldBytes;
      if (wire == kVarint ? in.ReadVarint64(&value)
                          : (wire == kFixed64 || wire == kFixed32) && in.Skip(bytes)) {
        continue;
      }
      return false;
    }
    if (!in.ReadVarintSizeAsInt(&bytes)) return false;
    if (field == nullptr || field->message_type() == nullptr) {
      // A packed number may be one byte here.
      const bool packed = field != nullptr && field->is_packable();
      const bool wide = packed && (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64 ||
                                   field->cpp_type() == FieldDescriptor::CPPTYPE_UINT64);
      budget -= kStringBytes + (packed ? int64_t{bytes} * (wide ? 8 : 4) : 0);
      if (!in.Skip(bytes)) return false;
      continue;
    }
    budget -= kMessageBytes;
    const auto [limit, depth_left] = in.IncrementRecursionDepthAndPushLimit(bytes);
    if (depth_left < 0 || !Charge(in, *field->message_type(), budget) ||
        !in.DecrementRecursionDepthAndPopLimit(limit)) {
      return false;
    }
  }
  return budget >= 0;
}

inline grpc::Status Check(grpc::ByteBuffer* buffer, const google::protobuf::MessageLite* message) {
  constexpr size_t kHarmlessBytes = 64 << 10;  // Below it, the walk would only cost time.
  if (buffer == nullptr || buffer->Length() <= kHarmlessBytes) return grpc::Status::OK;
  const auto* full = google::protobuf::DynamicCastMessage<google::protobuf::Message>(message);
  if (full == nullptr || !full->GetDescriptor()->name().ends_with("Request")) {
    return grpc::Status::OK;
  }
  grpc::ProtoBufferReader reader(buffer);
  google::protobuf::io::CodedInputStream in(&reader);
  int64_t budget = kBudgetBytes;
  if (Charge(in, *full->GetDescriptor(), budget)) return grpc::Status::OK;
  if (budget >= 0) return {grpc::StatusCode::INVALID_ARGUMENT, "the request is malformed"};
  return {grpc::StatusCode::RESOURCE_EXHAUSTED,
          "the request has so many parts that they would take over 64 MiB; send fewer at once"};
}

}  // namespace attnprep::bounded_parse

// The constraint makes it win over gRPC's own specialization for messages.
template <class T>
  requires std::is_class_v<T>
class grpc::SerializationTraits<
    T, typename std::enable_if<std::is_base_of<grpc::protobuf::MessageLite, T>::value>::type> {
 public:
  static Status Serialize(const protobuf::MessageLite& message, ByteBuffer* buffer, bool* owned) {
    return GenericSerialize<ProtoBufferWriter, T>(message, buffer, owned);
  }

  static Status Deserialize(ByteBuffer* buffer, protobuf::MessageLite* message) {
    Status checked = attnprep::bounded_parse::Check(buffer, message);
    if (checked.ok()) return GenericDeserialize<ProtoBufferReader, T>(buffer, message);
    buffer->Clear();
    return checked;
  }
};

#endif  // ATTNPREP_PROTO_BOUNDED_PARSE_H_
