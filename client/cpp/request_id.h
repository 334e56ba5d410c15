#ifndef ATTNPREP_CLIENT_CPP_REQUEST_ID_H_
#define ATTNPREP_CLIENT_CPP_REQUEST_ID_H_

#include <string>
#include <utility>

#include "grpcpp/client_context.h"

namespace attnprep {

// While it lives, this thread's calls carry `id`, which the service's log shows for those that fail
// or are slow. Characters other than visible ASCII are sent as "?". Make it on the stack.
class RequestId {
 public:
  explicit RequestId(std::string id) : id_(std::move(id)), outer_(std::exchange(current_, this)) {
    for (char& c : id_) {
      if (c < '!' || c > '~') c = '?';
    }
  }
  RequestId(const RequestId&) = delete;
  RequestId& operator=(const RequestId&) = delete;
  ~RequestId() { current_ = outer_; }

  // The clients call this. So can a program that uses a stub.
  static void AddTo(grpc::ClientContext& context) {
    if (current_ != nullptr) context.AddMetadata("x-request-id", current_->id_.substr(0, 128));
  }

 private:
  static inline thread_local const RequestId* current_ = nullptr;
  std::string id_;
  const RequestId* const outer_;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_REQUEST_ID_H_
