// Checks operations against their tensors and turns them into a program.
#ifndef ATTNPREP_RUNTIME_OPS_COMPILE_H_
#define ATTNPREP_RUNTIME_OPS_COMPILE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "attnprep/v1/tensor.pb.h"
#include "attnprep/v1/view.pb.h"
#include "google/protobuf/repeated_ptr_field.h"
#include "kernels/program.h"

namespace attnprep::v1 {
class Operation;
}

namespace attnprep::kernels {
struct ViewRecord;
}

namespace attnprep::runtime {

// Tells Compile where things are on the device. Whatever it returns must stay valid until the
// program has run. Compile keeps the codes of its errors and puts the field's name before them.
class Resolver {
 public:
  struct BoundView {
    const v1::View* view;  // Has passed CompleteView, and lies within the slab.
    std::byte* slab;
    kernels::ViewRecord* record = nullptr;  // Without them, operations check less.
    uint64_t* stamps = nullptr;
    bool managed = false;  // Only the engine whose step is open may write it.
    // True of an unmanaged cache's first view, since each token goes into that once.
    bool counts_tokens = false;
  };
  struct Allocation {
    std::byte* data;  // Aligned to 256 bytes.
    uint64_t region;
    uint64_t offset;
    uint64_t lease;
  };

  virtual ~Resolver() = default;

  virtual absl::StatusOr<std::span<std::byte>> Region(uint64_t id) = 0;
  virtual absl::StatusOr<BoundView> View(const v1::ViewRef& ref) = 0;
  // Device memory, aligned to 16 bytes, that will hold `data` when the program runs.
  virtual absl::StatusOr<std::byte*> Upload(std::string_view data) = 0;
  // Memory for an output that the caller will get. `bytes` may be 0.
  virtual absl::StatusOr<Allocation> Lease(uint64_t bytes) = 0;
  // Memory, aligned to 16 bytes, that is needed only while the program runs.
  virtual absl::StatusOr<std::byte*> Scratch(uint64_t bytes) = 0;
};

struct Compiled {
  kernels::Program program;
  std::vector<v1::Output> outputs;  // The leased ones.
  int64_t tokens = 0;               // Those that go into a view that `counts_tokens`.
};

// Launches nothing and reads no device memory. After an error the caller takes back what
// `resolver` handed out. The program has the effect of the operations in order; neighbours that do
// not touch each other's results may share a launch.
absl::StatusOr<Compiled> Compile(const google::protobuf::RepeatedPtrField<v1::Operation>& ops,
                                 Resolver& resolver);

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_COMPILE_H_
