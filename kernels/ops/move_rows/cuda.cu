#include <bit>

#include "kernels/cuda/launch.cuh"
#include "kernels/ops/move_rows/op.h"

namespace attnprep::kernels::cuda {
namespace {

// To or from scratch. One warp for each row of each view.
struct HalfMoveTask : Task<MoveRows> {
  Divisor pairs;

  explicit HalfMoveTask(const Params& params)
      : Task{.blocks = BlocksOfWarps(params.views * params.sources.size), .p = params},
        pairs(p.sources.size) {}

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t warp = GridWarp(block), view = pairs.Quotient(warp);
    if (view >= p.views) return;
    const auto [from, to] = p.CopyOf(view, pairs.Remainder(warp), context, Lane() == 0);
    if (!to.values) return;
    const RowSize size = p.pages[view].row;
    const bool has_scale = 4 * Lane() < size.scales;
    const uint32_t scale = has_scale ? Read<uint32_t>(from.scales + 4 * Lane()) : 0;
    constexpr int kStep = 16 * kWarpLanes;
    for (int at = 16 * Lane(); at < size.values; at += 2 * kStep) {
      const bool two = at + kStep < size.values;
      const uint4 low = Read<uint4>(from.values + at),
                  high = two ? Read<uint4>(from.values + at + kStep) : uint4{};
      Write(to.values + at, low);
      if (two) Write(to.values + at + kStep, high);
    }
    if (has_scale) Write(to.scales + 4 * Lane(), scale);
  }
};

// A block holds the same few pieces of all a view's pairs in registers, so one barrier keeps the
// reads before the writes. A piece is 16 bytes of values or 4 of scales.
struct WholeMoveTask : Task<MoveRows> {
  static constexpr int kThreads = 2 * MoveRows::kMaxWholePairs;

  Divisor pieces;  // Of a block.
  Divisor view_blocks;

  explicit WholeMoveTask(const Params& params)
      : Task{.p = params},
        pieces(
            std::min<uint32_t>(std::bit_floor<uint32_t>(kThreads / p.sources.size), kWarpLanes)) {
    int most = 0;
    for (int view = 0; view < p.views; ++view)
      most = std::max(most, p.pages[view].row.values / 16 + p.pages[view].row.scales / 4);
    view_blocks = Divisor(CeilDiv(most, pieces.value()));
    blocks = p.views * view_blocks.value();
  }

  ATTNPREP_DEVICE void Run(const Context& context, uint32_t block) const {
    const int32_t view = view_blocks.Quotient(block), pair = pieces.Quotient(threadIdx.x);
    const int piece = view_blocks.Remainder(block) * pieces.value() + pieces.Remainder(threadIdx.x);
    const RowSize size = p.pages[view].row;
    const int scale = piece - size.values / 16;
    const auto place = [&](RowAddress row) {
      return scale < 0 ? row.values + 16 * piece : row.scales + 4 * scale;
    };
    MoveRows::Copy copy = {};
    if (pair < p.sources.size && 4 * scale < size.scales)
      copy = p.CopyOf(view, pair, context, piece == 0);
    const bool moves = copy.to.values;
    const uint4 values = moves && scale < 0 ? Read<uint4>(place(copy.from)) : uint4{};
    const uint32_t scales = moves && scale >= 0 ? Read<uint32_t>(place(copy.from)) : 0;
    __syncthreads();
    if (moves) scale < 0 ? Write(place(copy.to), values) : Write(place(copy.to), scales);
  }
};

}  // namespace

int Launch(const MoveRows& p, const LaunchTarget& to) {
  return p.leg == MoveRows::Leg::kWhole ? LaunchTasks(to, WholeMoveTask(p))
                                        : LaunchTasks(to, HalfMoveTask(p));
}

}  // namespace attnprep::kernels::cuda
