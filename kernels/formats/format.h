// What a page format states about its bytes. docs/layouts.md has them all.
//
// A row is its first kQuantized values as Elements, then a scale for each kGroup of those, then the
// other values in 16 bits. With kScalesApart, a page holds all its rows without their scales, and
// then all the scales.
#ifndef ATTNPREP_KERNELS_FORMATS_FORMAT_H_
#define ATTNPREP_KERNELS_FORMATS_FORMAT_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/common/arguments.h"

namespace attnprep::kernels {

// The numbers are those of attnprep.v1.PageFormat.
enum class PageFormat : uint8_t {};

struct E4m3 {
  static constexpr int kBits = 8;
};
struct E2m1 {
  static constexpr int kBits = 4;
};

struct Ue8m0Scale {
  using Stored = uint8_t;
  static constexpr bool kOnlyPowersOfTwo = true;
  ATTNPREP_HD static Stored Encode(const Scale& scale) { return scale.Ue8m0(); }
  ATTNPREP_HD static float Decode(Stored stored) { return FromUe8m0(stored); }
};
struct RepeatedUe8m0Scale {
  using Stored = uint32_t;
  static constexpr bool kOnlyPowersOfTwo = true;
  ATTNPREP_HD static Stored Encode(const Scale& scale) { return scale.Ue8m0() * 0x01010101U; }
  ATTNPREP_HD static float Decode(Stored stored) { return FromUe8m0(stored); }
};
// For scales that are positive e4m3 numbers already.
struct E4m3Scale {
  using Stored = uint8_t;
  static constexpr bool kOnlyPowersOfTwo = false;
  static constexpr uint32_t kRebias = (127 - 7) << 3;
  ATTNPREP_HD static Stored Encode(const Scale& scale) {
    return scale.value < 0x1p-6f ? static_cast<uint32_t>(scale.value * 0x1p9f)
                                 : (Bits(scale.value) >> 20) - kRebias;
  }
  ATTNPREP_HD static float Decode(Stored stored) {
    const uint32_t code = stored & 0x7F;
    const float x =
        code < 8 ? static_cast<float>(code) * 0x1p-9f : FromBits((code + kRebias) << 20);
    return stored & 0x80 ? -x : x;
  }
};
struct Fp32Scale {
  using Stored = float;
  static constexpr bool kOnlyPowersOfTwo = false;
  ATTNPREP_HD static Stored Encode(const Scale& scale) { return scale.value; }
  ATTNPREP_HD static float Decode(Stored stored) { return stored; }
};

// A row's bytes, and those of its scales if they lie apart.
struct RowSize {
  int values;
  int scales;
};

// `values` is null for no row.
struct RowAddress {
  std::byte* values = nullptr;
  std::byte* scales = nullptr;
};

// The base of every format F. It also states kId and kWidths, the values that a row can have, and
// hides those of the defaults that differ.
template <typename F>
struct Format {  // NOLINT(bugprone-crtp-constructor-accessibility): it has only static members.
  static constexpr int kAll = 1 << 16;

  using Element = E4m3;
  static constexpr int kQuantized = kAll;

  // Without groups, a row has no scales.
  static constexpr int kGroup = 0;
  using ScaleType = Fp32Scale;
  static constexpr int kScales = 0;  // Those past the last group are zeros.
  static constexpr bool kScalesApart = false;
  static constexpr ScaleRule kDefaultRule = ScaleRule::kPow2Amax;

  static constexpr bool kViewScale = false;    // One scale serves the view, and lies outside it.
  static constexpr bool kPagesInRows = false;  // Readers count a page's stride in rows.
  static constexpr bool kDefaultWidth = true;  // A view without a width gets the first.
  static constexpr int kMostMultiple = 1;  // So many times the first width will do too, or fewer.
  static constexpr bool kTakesHadamard = false;  // These two are options of Encoding.
  static constexpr bool kTakesRoundOnce = false;

  static constexpr bool IsE4m3() { return std::is_same_v<typename F::Element, E4m3>; }
  static constexpr bool HasGroups() { return F::kGroup > 0; }
  static constexpr int ElementBytes(uint32_t values) { return values * F::Element::kBits / 8; }
  static constexpr int ScaleBytes() { return F::kScales * sizeof(typename F::ScaleType::Stored); }
  static constexpr int TailAt() {
    return ElementBytes(F::kQuantized) + (F::kScalesApart ? 0 : ScaleBytes());
  }
  static constexpr RowSize SizeOfRow(int width) {
    return {TailAt() + (width < F::kQuantized ? -ElementBytes(F::kQuantized - width)
                                              : 2 * (width - F::kQuantized)),
            F::kScalesApart ? ScaleBytes() : 0};
  }

  // Where the value in `column` lies, and where its scale does.
  ATTNPREP_HD static std::byte* ElementAt(RowAddress row, int column) {
    return row.values + (F::Element::kBits == 8 ? column : ElementBytes(column));
  }
  ATTNPREP_HD static std::byte* TailAt(RowAddress row, int column) {
    return row.values + (TailAt() - 2 * F::kQuantized) + 2 * column;
  }
  ATTNPREP_HD static auto* ScaleAt(RowAddress row, int column) {
    std::byte* first = F::kScalesApart ? row.scales : row.values + ElementBytes(F::kQuantized);
    return reinterpret_cast<F::ScaleType::Stored*>(first) + column / F::kGroup;
  }
  // Whether the group that starts at `column` has a place for a scale.
  static constexpr bool StartsScale(int column) {
    return column % F::kGroup == 0 && column < F::kScales * F::kGroup;
  }

  // For a group whose largest magnitude is `amax`.
  ATTNPREP_HD static Scale ScaleFor(ScaleRule rule, float amax) {
    if constexpr (std::is_same_v<typename F::Element, E2m1>) {
      return F::ScaleType::kOnlyPowersOfTwo ? Scale::ForE2m1(amax) : Scale::E4m3ForE2m1(amax);
    }
    return F::ScaleType::kOnlyPowersOfTwo ? Scale::PowerOfTwoForE4m3(rule, amax)
                                          : Scale::ForE4m3(rule, amax);
  }
  // What ScaleAt holds.
  ATTNPREP_HD static auto StoredScale(const Scale& scale, int column) {
    return column < F::kQuantized ? F::ScaleType::Encode(scale) : typename F::ScaleType::Stored{};
  }
};

// The formats that an operation takes. Its check and its kernels read the same list.
template <typename... F>
struct FormatList {
  static constexpr std::array<PageFormat, sizeof...(F)> kIds = {F::kId...};
  template <typename Other>
  static constexpr bool kHas = (std::is_same_v<F, Other> || ...);

  // Calls `visit(F{})` for the format with this id, and for no other.
  template <typename Visitor>
  [[gnu::always_inline]] static constexpr void Visit(PageFormat id, Visitor visit) {
    (void)((id == F::kId && (visit(F{}), true)) || ...);
  }
};

template <typename... A, typename... B>
constexpr FormatList<A..., B...> operator+(FormatList<A...>, FormatList<B...>) {
  return {};
}

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_FORMAT_H_
