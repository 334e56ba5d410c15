// Every page format, and which operations take it.
#ifndef ATTNPREP_KERNELS_FORMATS_ALL_H_
#define ATTNPREP_KERNELS_FORMATS_ALL_H_

#include "kernels/formats/index_rows.h"
#include "kernels/formats/kv584.h"
#include "kernels/formats/kv656.h"
#include "kernels/formats/plain_rows.h"
#include "kernels/formats/state.h"

namespace attnprep::kernels {

using V4KvFormats = FormatList<Kv584, Bf16Rows, Fp8Rows>;
using LatentFormats = FormatList<Kv656, Bf16Rows, Fp8Rows>;
using KvFormats = FormatList<Kv584, Kv656, Bf16Rows, Fp8Rows>;
using IndexFormats = FormatList<IndexFp8, IndexMxfp4>;
using StateFormats = FormatList<SavedInputs, OnlineState>;
using AllFormats = decltype(KvFormats{} + IndexFormats{} + StateFormats{});

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_ALL_H_
