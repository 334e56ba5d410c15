// Every page format, and which operations take it.
#ifndef ATTNPREP_KERNELS_FORMATS_ALL_H_
#define ATTNPREP_KERNELS_FORMATS_ALL_H_

#include "kernels/formats/index_rows.h"
#include "kernels/formats/kv288.h"
#include "kernels/formats/kv528.h"
#include "kernels/formats/kv584.h"
#include "kernels/formats/kv656.h"
#include "kernels/formats/plain_rows.h"
#include "kernels/formats/state.h"

namespace attnprep::kernels {

using V4KvFormats = FormatList<Kv584, Bf16Rows, Fp8Rows>;
using WindowFormats = decltype(V4KvFormats{} + FormatList<Kv528>{});
using CompressedLatentFormats = decltype(WindowFormats{} + FormatList<Kv288>{});
using LatentFormats = FormatList<Kv656, Bf16Rows, Fp8Rows>;
using KvFormats = FormatList<Kv584, Kv656, Kv528, Kv288, Bf16Rows, Fp8Rows>;
// A query's scale goes into its weight, so how the keys store theirs does not matter to it.
using IndexQueryFormats = FormatList<IndexFp8, IndexMxfp4>;
using IndexFormats = decltype(IndexQueryFormats{} + FormatList<IndexFp8Packed>{});
using StateFormats = FormatList<SavedInputs, OnlineState>;
using AllFormats =
    decltype(KvFormats{} + IndexFormats{} + StateFormats{} + FormatList<OpaqueRows>{});

}  // namespace attnprep::kernels

#endif  // ATTNPREP_KERNELS_FORMATS_ALL_H_
