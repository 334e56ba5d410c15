// Tasks compiled a second time for the settings that the models' own layouts use.
//
// A warp alone issues an instruction about every four cycles, and a branch takes it twenty. At
// decode sizes that is most of a kernel's time, so every choice of format or stride that can be
// made when compiling is worth it. A task lists those in a method Assume, with
// Is(field, value) and Holds(condition). The host checks the list, and the device assumes
// it.
#ifndef ATTNPREP_KERNELS_CUDA_SPECIALIZED_CUH_
#define ATTNPREP_KERNELS_CUDA_SPECIALIZED_CUH_

#include <optional>
#include <type_traits>

#include "kernels/cuda/launch.cuh"
#include "kernels/formats/pages.h"

namespace attnprep::kernels::cuda {

class Assumptions {
 public:
  template <typename T>
  ATTNPREP_HD void Is(T& field, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
    field = value;
#else
    Holds(field == value);
#endif
  }

  ATTNPREP_HD void Holds(bool condition) {
#ifdef __CUDA_ARCH__
    __builtin_assume(condition);
#else
    fits_ &= condition;
#endif
  }

  template <typename... T>
  ATTNPREP_HD void Dense(Vector<T>&... vectors) {
#ifdef __CUDA_ARCH__
    (Is(vectors.stride, sizeof(T)), ...);
#else
    (Holds(vectors.stride == sizeof(T) || vectors.size <= 1), ...);
#endif
  }
  template <typename... T>
  ATTNPREP_HD void Absent(Vector<T>&... vectors) {
    ((Is(vectors.data, nullptr), Is(vectors.size, 0)), ...);
  }

  // Its entries are pages of the view's rows.
  ATTNPREP_HD void Direct(BlockTable& table) {
    Absent(table.slot_map);
    Is(table.shift, 0);
  }

  ATTNPREP_HD void Fp32(RopeTable& table) { Is(table.bf16, false); }

  ATTNPREP_HD void Encodes(Encoding& encoding, PageFormat format) {
    Is(encoding.format, format);
    Holds(encoding.rule < ScaleRule::kLinear);
  }

  bool fits() const { return fits_; }

 private:
  bool fits_ = true;
};

template <typename T>
struct Specialized : T {
  static constexpr int kRegisters =
      T::kSpecializedRegisters ? T::kSpecializedRegisters : T::kRegisters;

  // A fused launch may lack some of its tasks.
  static bool Fits(T task) {
    Assumptions assumptions;
    task.Assume(assumptions);
    return task.blocks == 0 || assumptions.fits();
  }

  // The copy never exists: the compiler replaces its fields by constants or by the original's.
  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    T task = *this;
    Assumptions assumptions;
    task.Assume(assumptions);
    task.Run(context, block);
  }
};

// Launches `task` specialized if it fits. Empty otherwise.
template <typename T>
std::optional<cudaError_t> LaunchSpecialized(const LaunchTarget& to, const T& task) {
  if (!Specialized<T>::Fits(task)) return {};
  return LaunchTasks(to, Specialized<T>{task});
}

template <typename... Tasks>
cudaError_t LaunchSpecializedOrGeneral(const LaunchTarget& to, const Tasks&... tasks) {
  return (Specialized<Tasks>::Fits(tasks) && ...) ? LaunchTasks(to, Specialized<Tasks>{tasks}...)
                                                  : LaunchTasks(to, tasks...);
}

}  // namespace attnprep::kernels::cuda

#endif  // ATTNPREP_KERNELS_CUDA_SPECIALIZED_CUH_
