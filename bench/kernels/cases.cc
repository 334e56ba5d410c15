#include "bench/kernels/cases.h"

#include "bench/kernels/step.h"

namespace attnprep::bench {
namespace {

using kernels::CeilDiv;
using enum v1::PageFormat;

constexpr v1::DataType kBf16 = v1::DATA_TYPE_BFLOAT16, kFp32 = v1::DATA_TYPE_FLOAT32;
constexpr int kPageRows = 64;
constexpr int64_t kAngleBytes = 8 + 256;  // A token's position and its row of the RoPE table.

Workload One(std::string_view kind, const std::vector<Setting>& settings, int64_t bytes) {
  return {{MakeOp(kind, settings)}, bytes};
}

Workload All(const std::vector<Workload>& parts) {
  Workload all;
  for (const Workload& part : parts) {
    all.ops.insert(all.ops.end(), part.ops.begin(), part.ops.end());
    all.bytes += part.bytes;
  }
  return all;
}

Workload V4Insert(const Step& s, int heads, int padded_heads,
                  v1::PageFormat format = PAGE_FORMAT_KV584) {
  const Step::Pool pool = s.AddPool(format, kPageRows);
  const int64_t out = format == PAGE_FORMAT_FP8 ? 512 : 1024;
  return One("qnorm_rope_kv_insert",
             {{"q", s.in.Activation(kBf16, {s.tokens, heads, 512})},
              {"kv", s.in.Activation(kBf16, {s.tokens, 512})},
              {"positions", s.positions},
              {"slots", pool.slots},
              {"rope_table", s.in.RopeTable()},
              {"eps", 1e-6},
              {"view", pool.view},
              {"padded_heads", padded_heads}},
             s.tokens * (heads * 1024 + padded_heads * out + 1024 +
                         (format == PAGE_FORMAT_KV584 ? 584 : out) + 8 + kAngleBytes));
}

Workload MlaInsert(const Step& s, v1::PageFormat format, int row_bytes) {
  const Step::Pool pool = s.AddPool(format, kPageRows, 1, 576);
  return One("mla_insert",
             {{"latent", s.in.Activation(kBf16, {s.tokens, 512})},
              {"k_rope", s.in.Activation(kBf16, {s.tokens, 64})},
              {"slots", pool.slots},
              {"view", pool.view},
              {"norm_weight", s.in.Normal(kBf16, {512})},
              {"eps", 1e-6},
              {"rope_table", s.in.RopeTable()},
              {"positions", s.positions}},
             s.tokens * (1152 + row_bytes + 8 + kAngleBytes));
}

// The first part is head-major, as the absorbed product leaves it.
Workload PackQuery(const Step& s, int heads, bool rotary, bool fp8) {
  v1::Tensor nope = s.in.Activation(kBf16, {s.tokens, heads, 512});
  for (const int64_t stride : {int64_t{512}, 512 * s.tokens, int64_t{1}}) nope.add_strides(stride);
  std::vector<Setting> settings = {{"q_nope", nope}};
  if (fp8) settings.emplace_back("q_scale", 0.5);
  if (rotary) {
    settings.insert(settings.end(), {{"q_rope", s.in.Activation(kBf16, {s.tokens, heads, 64})},
                                     {"rope_table", s.in.RopeTable()},
                                     {"positions", s.positions}});
  }
  return One("pack_query", settings,
             s.tokens * (heads * (rotary ? 576 : 512) * (fp8 ? 3 : 4) + rotary * kAngleBytes));
}

Workload IndexQuery(const Step& s, v1::PageFormat format, bool hadamard,
                    const char* rotation = "ROTATION_LAST_ADJACENT") {
  return One(
      "index_query",
      {{"q", s.in.Activation(kBf16, {s.tokens, 64, 128})},
       {"weights", s.in.Activation(kBf16, {s.tokens, 64})},
       {"positions", s.positions},
       {"rope_table", s.in.RopeTable()},
       {"rotation", rotation},
       {"view", s.in.AddGeometry(format, kPageRows, 1, 0, hadamard)}},
      s.tokens * (64 * (256 + 2 + 4 + (format == PAGE_FORMAT_INDEX_FP8 ? 128 : 68)) + kAngleBytes));
}

Workload IndexKeyInsert(const Step& s) {
  const Step::Pool pool = s.AddPool(PAGE_FORMAT_INDEX_FP8, kPageRows);
  return One("index_key_insert",
             {{"k", s.in.Activation(kBf16, {s.tokens, 128})},
              {"slots", pool.slots},
              {"view", pool.view},
              {"norm_weight", s.in.Normal(kFp32, {128})},
              {"norm_bias", s.in.Normal(kFp32, {128})},
              {"eps", 1e-6},
              {"rotation", "ROTATION_FIRST_SPLIT"},
              {"rope_table", s.in.RopeTable()},
              {"positions", s.positions}},
             s.tokens * (256 + 132 + 8 + kAngleBytes));
}

Workload RmsNorm(const Step& s) {
  return One("rms_norm",
             {{"x", s.in.Activation(kBf16, {s.tokens, 1536})},
              {"weight", s.in.Normal(kBf16, {1536})},
              {"eps", 1e-6}},
             s.tokens * 2 * 2 * 1536);
}

Workload RotateQuery(const Step& s) {
  return One("rotate_query",
             {{"q_rope", s.in.Activation(kBf16, {s.tokens, 64, 64})},
              {"rope_table", s.in.RopeTable()},
              {"positions", s.positions}},
             s.tokens * (2 * 64 * 128 + kAngleBytes));
}

std::vector<Setting> WithGroups(const Step& s, const Step::Pool& out, const Step::Pool& state,
                                std::vector<Setting> more) {
  more.insert(more.end(), {{"positions", s.positions},
                           {"token_to_request", s.requests},
                           {"view", out.view},
                           {"slots", out.slots},
                           {"state.view", state.view},
                           {"state.slots", state.slots},
                           {"state.block_table.table", state.table},
                           {"state.block_table.wraps", 1}});
  return more;
}

Workload Compress(const Step& s, int ratio, int width, bool online = false) {
  const int projected = ratio == 4 ? 2 * width : width;
  const Step::Pool out =
      s.AddPool(width == 512 ? PAGE_FORMAT_KV584 : PAGE_FORMAT_INDEX_FP8, 256 / ratio, ratio);
  const Step::Pool state =
      online ? s.AddPool(PAGE_FORMAT_ONLINE_STATE, 1, 1, 0, 1)
             : s.AddPool(PAGE_FORMAT_STATE, 4, 1, 2 * projected, ratio == 4 ? 7 : 127);
  const int64_t input = 8 * projected, emitted = (width == 512 ? 584 : 132) + 256;
  // A decode step also saves each token, and reads the saved members.
  const int64_t saved =
      online ? s.tokens * 2 * 6144 : s.tokens * input + out.rows * (ratio * input - 8 * width);
  return One("compress",
             WithGroups(s, out, state,
                        {{"kv_score", s.in.Activation(kFp32, {s.tokens, 2 * projected})},
                         {"ape", s.in.Normal(kFp32, {ratio, projected})},
                         {"norm_weight", s.in.Normal(kBf16, {width})},
                         {"eps", 1e-6},
                         {"ratio", ratio},
                         {"rope_table", s.in.RopeTable()}}),
             s.tokens * (input + 28) + out.rows * emitted + (s.tokens <= kMaxDecode ? saved : 0));
}

Workload CompressLatent(const Step& s, int ratio, v1::PageFormat format, int row_bytes) {
  const Step::Pool out = s.AddPool(format, kPageRows / ratio, ratio);
  std::vector<Setting> settings = {{"kv_score", s.in.Activation(kFp32, {s.tokens, 512 * ratio})},
                                   {"norm_weight", s.in.Normal(kBf16, {512})},
                                   {"eps", 1e-20},
                                   {"ratio", ratio},
                                   {"rope_table", s.in.RopeTable()}};
  if (ratio == 1) {
    settings.insert(settings.end(), {{"positions", s.positions},
                                     {"token_to_request", s.requests},
                                     {"view", out.view},
                                     {"slots", out.slots}});
  } else {
    settings = WithGroups(s, out, s.AddPool(PAGE_FORMAT_STATE, 2, 1, 1024, 1), settings);
  }
  // In a decode step each token of a pair is either saved, or reads the one that was.
  const int64_t input = int64_t{2048} * ratio,
                state = ratio > 1 && s.tokens <= kMaxDecode ? input : 0;
  return One("compress_latent", settings,
             s.tokens * (input + state + 1024 + 28) + out.rows * (row_bytes + 256));
}

Workload PoolIndexKeys(const Step& s) {
  return One("pool_index_keys",
             WithGroups(s, s.AddPool(PAGE_FORMAT_INDEX_FP8, kPageRows, 4, 0, 0, true),
                        s.AddPool(PAGE_FORMAT_STATE, 4, 1, 256, 3),
                        {{"k", s.in.Activation(kBf16, {s.tokens, 128})},
                         {"gate", s.in.Activation(kBf16, {s.tokens, 128})},
                         {"ape", s.in.Normal(kFp32, {4, 128})}}),
             s.tokens * (512 + 28 + 132 / 4));
}

Workload TopK(const Step& s, std::string_view kind, int top_k, int ratio,
              std::vector<Setting> more = {}) {
  more.insert(more.end(),
              {{"indices", s.in.Produced(s.in.Below(kContext / ratio, {s.tokens, top_k}))},
               {"positions", s.in.Int64s(std::vector<int64_t>(s.tokens, kContext - 1))},
               {"ratio", ratio}});
  return One(kind, s.Lookup(kPageRows, ratio, more), s.tokens * (8 * top_k + 16));
}

// Rows have from half of `longest` scores to all. Crowded ones lie within 2% of 1. The neighbour
// does not write the scores, so they come from memory and not from L2.
Workload Select(Inputs& in, int64_t tokens, int top_k, int longest, bool crowded) {
  const bool decodes = tokens <= kMaxDecode;
  const int64_t width = decodes ? 1 << 20 : longest, requests = decodes ? tokens : 1;
  std::vector<int32_t> lengths(tokens, longest), request(tokens);
  for (int t = 1; decodes && t < tokens; ++t) {
    lengths[t] -= static_cast<int32_t>(in.random()() % (longest / 2));
    request[t] = t;
  }
  const v1::Tensor scores =
      crowded ? in.NearOne({tokens, width}) : in.Normal(kFp32, {tokens, width});
  v1::Tensor selected;
  selected.mutable_output()->set_name("indices_out");
  return {
      {MakeOp("select_top_k",
              {{"scores", scores}, {"top_k", top_k}, {"lengths", in.Produced(in.Int32s(lengths))}}),
       MakeOp("global_topk",
              {{"indices", selected},
               {"token_to_request", in.Int32s(request)},
               {"block_table.table", in.Below(1 << 16, {requests, width / kPageRows})},
               {"view", in.AddGeometry(PAGE_FORMAT_KV584, kPageRows, 1 << 16)}})},
      4 * (std::reduce(lengths.begin(), lengths.end(), int64_t{0}) + tokens * 2 * top_k)};
}

// V4.1's two selections: of 2,048 blocks, or of 512 rows within such blocks.
Workload SelectCandidates(Inputs& in, int64_t tokens, bool within) {
  constexpr int kLength = 65536, kBlock = 8, kBlocks = 2048;
  std::vector<Setting> settings = {
      {"scores", in.Normal(kFp32, {tokens, kLength})},
      {"lengths", in.Produced(in.Int32s(std::vector<int32_t>(tokens, kLength)))},
      {"top_k", within ? 512 : kBlocks},
      {"block", kBlock}};
  if (within) settings.emplace_back("candidates", in.Below(kLength / kBlock, {tokens, kBlocks}));
  return One("select_top_k", settings,
             4 * tokens * (kBlocks + (within ? kBlocks * kBlock + 512 : kLength)));
}

Case OfSelect(int top_k, int longest, bool crowded, std::vector<int> tokens = {32}) {
  return {absl::StrCat("select_top_k/", top_k, "_of_", longest, crowded ? "_crowded" : ""),
          std::move(tokens),
          [=](Inputs& in, int n) { return Select(in, n, top_k, longest, crowded); }};
}

Workload Unrotate(const Step& s, bool packed) {
  return One("unrotate_output",
             {{"attention", s.in.Activation(kBf16, {s.tokens, 64, 512})},
              {"positions", s.positions},
              {"rope_table", s.in.RopeTable()},
              {"packed_scales", int{packed}}},
             s.tokens * (64 * (1024 + 512 + (packed ? 4 : 16)) + kAngleBytes));
}

// Each sequence has a block of five.
Workload BlockWindow(Inputs& in, int tokens) {
  std::vector<int64_t> positions;
  std::vector<int32_t> requests;
  for (int t = 0; t < tokens; ++t) {
    positions.push_back(1000 + t);
    requests.push_back(t / 5);
  }
  return One("block_window_indices",
             {{"positions", in.Int64s(positions)},
              {"token_to_request", in.Int32s(requests)},
              {"block_table.table", in.Below(1024, {tokens / 5, 64})},
              {"view", in.AddGeometry(PAGE_FORMAT_KV584, kPageRows, 1024)},
              {"window", 128},
              {"max_block", 16}},
             int64_t{tokens} * (4 * 192 + 16));
}

Workload ConcatKeys(const Step& s) {
  return One("concat_keys",
             {{"k_nope", s.in.Activation(kBf16, {s.tokens, 128, 128})},
              {"k_rope", s.in.Activation(kBf16, {s.tokens, 64})}},
             s.tokens * 2 * (128 * (128 + 192) + 64));
}

Workload Combine(const Step& s) {
  const int each = s.tokens / s.sequences, gathered = each + 127;
  std::vector<int32_t> starts(s.sequences + 1);
  for (int b = 0; b <= s.sequences; ++b) starts[b] = b * each;
  return One("combine_topk_window",
             {{"indices", s.in.Produced(s.in.Below(kContext / 8, {s.tokens, 512}))},
              {"query_starts", s.in.Int32s(starts)},
              {"seq_lens", s.in.Int32s(std::vector(s.sequences, kContext))},
              {"gather_lens", s.in.Int32s(std::vector(s.sequences, gathered))},
              {"ratio", 4},
              {"window", 128},
              {"request_rows", kContext / 4 + gathered},
              {"window_offset", kContext / 4}},
             s.tokens * (4 * (512 + 640) + 4));
}

// Four requests share the rows equally.
Workload Gather(Inputs& in, int rows, std::string_view kind, v1::PageFormat format, int row_bytes) {
  const int each = rows / 4, width = CeilDiv(each, kPageRows);
  std::vector<Setting> settings = {
      {"view", in.AddView(format, kPageRows, 4 * width)},
      {"block_table.table", in.Int32s(Shuffled(in, 4 * width), {4, width})}};
  std::vector<int32_t> starts = {0, each, 2 * each, 3 * each};
  if (kind == "gather_index_keys") {
    starts.push_back(rows);
  } else {
    settings.emplace_back("seq_lens", in.Int32s(std::vector(4, each)));
  }
  if (kind == "gather_padded") {
    settings.emplace_back("out_rows", each);
  } else {
    settings.insert(settings.end(), {{"row_starts", in.Int32s(starts)}, {"rows", rows}});
  }
  return One(kind, settings, int64_t{rows} * row_bytes);
}

// Moves rows in the KV and index keys of six layers.
Workload MoveRows(Inputs& in, int rows) {
  const int pages = CeilDiv(2 * rows, kPageRows);
  const std::vector<int32_t> slots = Shuffled(in, pages * kPageRows);
  std::vector<Setting> settings = {{"sources", in.Int64s({slots.begin(), slots.begin() + rows})},
                                   {"destinations", in.Int64s({slots.end() - rows, slots.end()})}};
  for (int layer = 0; layer < 6; ++layer) {
    settings.emplace_back("views", in.AddView(PAGE_FORMAT_KV656, kPageRows, pages));
    settings.emplace_back("views", in.AddView(PAGE_FORMAT_INDEX_FP8, kPageRows, pages));
  }
  return One("move_rows", settings, int64_t{rows} * 6 * 2 * (656 + 132));
}

Case OfStep(std::string name, Workload (*make)(const Step&), bool large = false) {
  std::vector<int> tokens = {1, 32, 256, 8192};
  if (large) tokens.push_back(32768);
  return {std::move(name), tokens, [make](Inputs& in, int n) { return make(Step(in, n)); }};
}

}  // namespace

std::vector<Case> KernelCases() {
  using S = const Step&;
  std::vector<Case> cases = {
      OfStep("qnorm_rope_kv_insert/64", [](S s) { return V4Insert(s, 64, 64); }),
      OfStep("qnorm_rope_kv_insert/8_to_64", [](S s) { return V4Insert(s, 8, 64); }),
      OfStep("qnorm_rope_kv_insert/bf16",
             [](S s) { return V4Insert(s, 64, 64, PAGE_FORMAT_BF16); }),
      OfStep("qnorm_rope_kv_insert/fp8", [](S s) { return V4Insert(s, 64, 64, PAGE_FORMAT_FP8); }),
      OfStep(
          "mla_insert/kv656", [](S s) { return MlaInsert(s, PAGE_FORMAT_KV656, 656); }, true),
      OfStep(
          "mla_insert/bf16", [](S s) { return MlaInsert(s, PAGE_FORMAT_BF16, 1152); }, true),
      OfStep(
          "pack_query/8x512_fp8", [](S s) { return PackQuery(s, 8, false, true); }, true),
      OfStep("pack_query/64x576_bf16", [](S s) { return PackQuery(s, 64, true, false); }),
      OfStep("pack_query/64x576_fp8", [](S s) { return PackQuery(s, 64, true, true); }),
      OfStep("rms_norm/1536", RmsNorm),
      OfStep("rotate_query/64", RotateQuery),
      OfStep("concat_keys/128", ConcatKeys),
      OfStep("unrotate_output/fp32_scales", [](S s) { return Unrotate(s, false); }),
      OfStep("unrotate_output/packed_scales", [](S s) { return Unrotate(s, true); }),
      OfStep("index_query/fp8", [](S s) { return IndexQuery(s, PAGE_FORMAT_INDEX_FP8, false); }),
      OfStep(
          "index_query/fp8_split",
          [](S s) { return IndexQuery(s, PAGE_FORMAT_INDEX_FP8, false, "ROTATION_FIRST_SPLIT"); }),
      OfStep("index_query/fp8_hadamard",
             [](S s) { return IndexQuery(s, PAGE_FORMAT_INDEX_FP8, true); }),
      OfStep("index_query/mxfp4",
             [](S s) { return IndexQuery(s, PAGE_FORMAT_INDEX_MXFP4, false); }),
      OfStep("index_query/mxfp4_hadamard",
             [](S s) { return IndexQuery(s, PAGE_FORMAT_INDEX_MXFP4, true); }),
      OfStep("index_key_insert", IndexKeyInsert),
      OfStep("compress/4", [](S s) { return Compress(s, 4, 512); }),
      OfStep("compress/4_index", [](S s) { return Compress(s, 4, 128); }),
      OfStep("compress/128", [](S s) { return Compress(s, 128, 512); }),
      OfStep("compress/128_online", [](S s) { return Compress(s, 128, 512, true); }),
      OfStep("compress_latent/1", [](S s) { return CompressLatent(s, 1, PAGE_FORMAT_KV584, 584); }),
      OfStep("compress_latent/2", [](S s) { return CompressLatent(s, 2, PAGE_FORMAT_KV584, 584); }),
      OfStep("compress_latent/2_kv288",
             [](S s) { return CompressLatent(s, 2, PAGE_FORMAT_KV288, 288); }),
      OfStep("pool_index_keys", PoolIndexKeys),
      OfStep(
          "global_topk/512", [](S s) { return TopK(s, "global_topk", 512, 4); }, true),
      OfStep(
          "remap_indices/2176",
          [](S s) { return TopK(s, "remap_indices", 2176, 1, {{"compact", 1}}); }, true),
      OfStep("remap_indices/2048_of_4_ranks",
             [](S s) {
               return TopK(s, "remap_indices", 2048, 1,
                           {{"compact", 1}, {"context_parallel.size", 4}});
             }),
      OfStep("window_indices",
             [](S s) {
               return One("window_indices",
                          s.Lookup(kPageRows, 1, {{"positions", s.positions}, {"window", 128}}),
                          s.tokens * (512 + 16));
             }),
      {"block_window_indices", {5, 160}, BlockWindow},
      OfStep("compressed_indices",
             [](S s) {
               return One(
                   "compressed_indices",
                   s.Lookup(2, 128, {{"positions", s.positions}, {"ratio", 128}, {"width", 1024}}),
                   s.tokens * (4096 + 16));
             }),
      OfStep("combine_topk_window", Combine),
      OfStep("compressed_slots",
             [](S s) {
               return One("compressed_slots",
                          s.Lookup(kPageRows, 4, {{"positions", s.positions}, {"ratio", 4}}),
                          s.tokens * 20);
             }),
      OfStep("expand_pools",
             [](S s) {
               return One("expand_pools",
                          {{"pools", s.in.Produced(s.in.Below(512, {s.tokens, 512}))},
                           {"positions", s.positions}},
                          s.tokens * (4 * (512 + 2176) + 8));
             }),
      OfStep("mask_empty_rows",
             [](S s) {
               return One("mask_empty_rows",
                          {{"lengths", s.in.Produced(s.in.Below(16, {s.tokens}))},
                           {"lse_out", s.in.Activation(kFp32, {s.tokens, 64})}},
                          s.tokens * (4 + 256 / 16));
             }),
      {"gather_padded/kv584",
       {256, 8192, kContext},
       [](Inputs& in, int n) {
         return Gather(in, n, "gather_padded", PAGE_FORMAT_KV584, 584 + 1024);
       }},
      {"gather_padded/kv288",
       {256, 8192, kContext},
       [](Inputs& in, int n) {
         return Gather(in, n, "gather_padded", PAGE_FORMAT_KV288, 288 + 1024);
       }},
      {"gather_packed/kv656",
       {256, 8192, kContext},
       [](Inputs& in, int n) {
         return Gather(in, n, "gather_packed", PAGE_FORMAT_KV656, 656 + 1152);
       }},
      {"gather_index_keys",
       {256, 8192, 4 * kContext},
       [](Inputs& in, int n) {
         return Gather(in, n, "gather_index_keys", PAGE_FORMAT_INDEX_FP8, 2 * 132);
       }},
      {"move_rows", {1, 32, 256}, MoveRows},
      {"select_top_k/blocks",
       {32},
       [](Inputs& in, int n) { return SelectCandidates(in, n, false); }},
      {"select_top_k/candidates",
       {32},
       [](Inputs& in, int n) { return SelectCandidates(in, n, true); }},
      OfStep("layer/v4_ratio_4",
             [](S s) {
               return All({V4Insert(s, 64, 64), Compress(s, 4, 512), Compress(s, 4, 128),
                           IndexQuery(s, PAGE_FORMAT_INDEX_FP8, false)});
             }),
      OfStep("layer/v4_ratio_128",
             [](S s) { return All({V4Insert(s, 64, 64), Compress(s, 128, 512)}); }),
      OfStep("layer/v4_ratio_128_online",
             [](S s) { return All({V4Insert(s, 64, 64), Compress(s, 128, 512, true)}); }),
      OfStep("layer/v32",
             [](S s) {
               return All({MlaInsert(s, PAGE_FORMAT_KV656, 656), PackQuery(s, 64, true, false),
                           IndexKeyInsert(s),
                           IndexQuery(s, PAGE_FORMAT_INDEX_FP8, false, "ROTATION_FIRST_SPLIT")});
             }),
      OfStep("layer/v32_without_copy",
             [](S s) {
               return All({MlaInsert(s, PAGE_FORMAT_KV656, 656), RotateQuery(s), IndexKeyInsert(s),
                           IndexQuery(s, PAGE_FORMAT_INDEX_FP8, false, "ROTATION_FIRST_SPLIT")});
             }),
  };
  for (const int top_k : {512, 2048}) {
    for (const int longest : {4096, 65536, 1 << 20}) {
      for (const bool crowded : {false, true}) cases.push_back(OfSelect(top_k, longest, crowded));
    }
    cases.push_back(OfSelect(top_k, 32768, false, {8192}));
  }
  return cases;
}

}  // namespace attnprep::bench
