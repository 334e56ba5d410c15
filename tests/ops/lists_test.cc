// Lists of operations: their checks, their order, and launches that they share.
#include <numeric>

#include "kernels/ops/all.h"
#include "tests/ops/sandbox.h"

namespace attnprep::tests {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

// The operations of one layer of each model, for a prefill from position 0.
class Layers {
 public:
  Layers(Sandbox& box, int64_t tokens, int64_t heads)
      : box_(box), tokens_(tokens), heads_(heads), rope_(box.RopeTable(tokens + 1)) {
    Ints position(tokens);
    std::iota(position.begin(), position.end(), 0);
    positions_ = box.Integers(kInt64, position);
  }

  v1::Operation V4Insert() {
    return Op("qnorm_rope_kv_insert", PAGE_FORMAT_KV584,
              {{"q", Normal({heads_, 512})},
               {"kv", Normal({512})},
               {"slots", positions_},
               {"eps", 1e-6}});
  }
  v1::Operation MlaInsert() {
    return Op("mla_insert", PAGE_FORMAT_KV656,
              {{"latent", Normal({512})}, {"k_rope", Normal({64})}, {"slots", positions_}});
  }
  v1::Operation PackQuery() {
    return MakeOp("pack_query",
                  {{"q_nope", Normal({heads_, 512})}, {"q_rope", Normal({heads_, 64})}});
  }
  v1::Operation RotateQuery() {
    return MakeOp(
        "rotate_query",
        {{"q_rope", Normal({heads_, 64})}, {"positions", positions_}, {"rope_table", rope_}});
  }
  v1::Operation IndexQuery() {
    return Op("index_query", PAGE_FORMAT_INDEX_FP8,
              {{"q", Normal({heads_, 128})}, {"weights", Normal({heads_})}, {"rotation", 1}});
  }
  v1::Operation IndexKeys() {
    return Op("index_key_insert", PAGE_FORMAT_INDEX_FP8,
              {{"k", Normal({128})}, {"slots", positions_}, {"rotation", 2}});
  }
  v1::Operation Compress(int ratio, int64_t width, bool online = false) {
    const int64_t projected = ratio == 4 ? 2 * width : width;
    return Op(
        "compress",
        width == 512           ? PAGE_FORMAT_KV584
        : box_.options().usual ? PAGE_FORMAT_INDEX_FP8
                               : PAGE_FORMAT_INDEX_MXFP4,
        {{"kv_score", Normal({2 * projected}, kFp32)},
         {"ratio", ratio},
         {"eps", 1e-6},
         {"slots", positions_},
         {"ape", box_.Floats(kFp32, {ratio, projected}, box_.Normals(ratio * projected), true)},
         {"norm_weight", box_.Floats(kBf16, {width}, box_.Normals(width))},
         {"token_to_request", box_.Integers(kInt32, Ints(tokens_))},
         {"state.slots", positions_},
         {"state.view", online ? box_.AddView(PAGE_FORMAT_ONLINE_STATE, 1, tokens_ + 1)
                               : box_.AddView(PAGE_FORMAT_STATE, 1, tokens_ + 1,
                                              absl::StrCat("width: ", 2 * projected))},
         {"state.block_table.table", box_.Integers(kInt32, {0}, {1, 1})}});
  }

  std::vector<Ops> All() {
    return {{V4Insert(), Compress(4, 512), Compress(4, 128), IndexQuery()},
            {V4Insert(), Compress(128, 512)},
            {V4Insert(), Compress(128, 512, true)},
            {MlaInsert(), PackQuery(), IndexKeys(), IndexQuery()},
            {MlaInsert(), RotateQuery(), IndexKeys(), IndexQuery()}};
  }

 private:
  v1::Tensor Normal(Shape shape, v1::DataType dtype = kBf16) {
    shape.insert(shape.begin(), tokens_);
    return box_.Floats(
        dtype, shape,
        box_.Normals(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies())));
  }
  v1::Operation Op(std::string_view kind, v1::PageFormat format, Settings settings) {
    settings.insert(settings.end(), {{"view", box_.AddView(format, 4, tokens_ / 4 + 1)},
                                     {"positions", positions_},
                                     {"rope_table", rope_}});
    return MakeOp(kind, settings);
  }

  Sandbox& box_;
  int64_t tokens_, heads_;
  v1::Tensor rope_, positions_;
};

size_t Groups(Sandbox& box, const Ops& ops) {
  return runtime::Compile({ops.begin(), ops.end()}, box).value().program->groups.size();
}

using ListsTest = DeviceTest;
ON_BOTH_DEVICES(ListsTest);

TEST_P(ListsTest, ALayerInOneListGivesTheBytesOfItsOperationsAlone) {
  const bool cuda = GetParam() == "cuda";
  const int many_tokens = cuda ? 170 : 1, many_heads = cuda ? 22 : 1;
  for (const auto& [tokens, heads, options] : {std::tuple(9, 3, Sandbox::Options{.usual = true}),
                                               {many_tokens, many_heads, {.usual = true}},
                                               {many_tokens, 3, {.strided = true}}}) {
    Sandbox together(GetParam(), 1, options), apart(GetParam(), 1, options);
    for (const Ops& ops : Layers(together, tokens, heads).All()) together.Run(ops);
    for (const Ops& ops : Layers(apart, tokens, heads).All()) {
      for (const v1::Operation& op : ops) apart.Run({op});
    }
    EXPECT_EQ(together.faults(), Faults{});
    together.ExpectSameAs(apart, true);
  }
}

TEST_P(ListsTest, AnEmptyBatchSucceeds) {
  Sandbox box(GetParam());
  for (const Ops& ops : Layers(box, 0, 2).All()) {
    EXPECT_EQ(box.Run(ops).at("q_out").shape(0), 0);
    EXPECT_EQ(Groups(box, ops), 0);
  }
}

TEST_P(ListsTest, AnOperationTakesAnEarlierOnesOutput) {
  Sandbox box(GetParam());
  const Outputs out =
      box.Run({MakeOp("expand_pools", {{"pools", box.Integers(kInt32, {1}, {1, 1})},
                                       {"positions", box.Integers(kInt64, {8})}}),
               MakeOp("remap_indices", {{"indices.output.name", "'indices_out'"},
                                        {"token_to_request", box.Integers(kInt32, {0})},
                                        {"block_table.table", box.Integers(kInt32, {2, 0}, {1, 2})},
                                        {"view", box.AddView(PAGE_FORMAT_KV656, 8, 3)}})});
  EXPECT_THAT(std::span<const int64_t>(box.Integers(out.at("slots_out"))).first(6),
              testing::ElementsAre(20, 21, 22, 23, 0, -1));
}

TEST_P(ListsTest, BadSlotsPositionsAndValuesSpoilOnlyTheirOwnRows) {
  Sandbox box(GetParam());
  Reals q = box.Normals(5 * 512), kv = box.Normals(5 * 512);
  q[4 * 512] = INFINITY;
  std::fill_n(kv.begin() + 512, 512, NAN);  // Padding.
  const v1::ViewRef view = box.AddView(PAGE_FORMAT_KV584, 4, 2, "offset: 576");
  const Outputs out =
      box.Run("qnorm_rope_kv_insert", {{"q", box.Floats(kBf16, {5, 1, 512}, q)},
                                       {"kv", box.Floats(kBf16, {5, 512}, kv)},
                                       {"positions", box.Integers(kInt64, {0, 0, 0, 3, 0})},
                                       {"slots", box.Integers(kInt64, {5, -1, 8, 2, 6})},
                                       {"rope_table", box.RopeTable(3)},
                                       {"eps", 1e-6},
                                       {"view", view},
                                       {"padded_heads", 2}});
  box.ExpectOnlyWritten(view, {5, 6});
  const Bytes bytes = box.Raw(out.at("q_out"));
  EXPECT_THAT(std::span(bytes).subspan(3 * 2048, 2048), Each(0));
  EXPECT_THAT(std::span(bytes).last(1024), Each(0));
  EXPECT_THAT(Slice(box.Decode(out.at("q_out")).values, 0, 4 * 1024),
              Each(testing::Not(testing::IsNan())));
  EXPECT_EQ(box.faults(), (Faults{{"slot", 1}, {"position", 1}, {"non_finite", 1}}));
}

TEST_P(ListsTest, EveryRowOperationCountsANan) {
  Sandbox box(GetParam());
  Layers layers(box, 2, 2);
  const Ops ops = {layers.V4Insert(), layers.MlaInsert(), layers.PackQuery(), layers.IndexQuery(),
                   layers.IndexKeys()};
  for (const v1::Tensor& input :
       {ops[0].qnorm_rope_kv_insert().kv(), ops[1].mla_insert().k_rope(),
        ops[2].pack_query().q_rope(), ops[3].index_query().q(), ops[4].index_key_insert().k()}) {
    std::ranges::fill(box.Memory(input.region()).last(2), Sandbox::kPoison);
  }
  box.Run(ops);
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 5}}));
}

TEST_P(ListsTest, TheQueriesOfPaddingAreNotCounted) {
  // On the GPU the larger batch takes the index query's other kernel.
  for (const int tokens : {3, GetParam() == "cuda" ? 300 : 4}) {
    Sandbox box(GetParam());
    const int heads = tokens > 4 ? 64 : 2;
    Ints positions(tokens), slots(tokens, -1);
    positions[1] = 1 << 20;
    slots[0] = 0;
    const Settings rope = {{"positions", box.Integers(kInt64, positions)},
                           {"rope_table", box.RopeTable(1)}};
    const auto op = [&](std::string_view kind, Settings settings) {
      settings.insert(settings.end(), rope.begin(), rope.end());
      settings.emplace_back(kind == "qnorm_rope_kv_insert" ? "slots" : "valid",
                            box.Integers(kInt64, slots));
      return MakeOp(kind, settings);
    };
    const auto nans = [&](int width) { return box.Poisoned(kBf16, {tokens, heads, width}); };
    for (const v1::Operation& alone :
         {op("qnorm_rope_kv_insert", {{"q", nans(512)},
                                      {"kv", box.Poisoned(kBf16, {tokens, 512})},
                                      {"eps", 1e-6},
                                      {"view", box.AddView(PAGE_FORMAT_KV584, 1, 1)}}),
          op("pack_query", {{"q_nope", nans(512)}, {"q_rope", nans(64)}}),
          op("rotate_query", {{"q_rope", nans(64)}}),
          op("index_query", {{"q", nans(128)},
                             {"weights", box.Poisoned(kBf16, {tokens, heads})},
                             {"rotation", 1},
                             {"view", box.AddView(PAGE_FORMAT_INDEX_FP8, 1, 1)}})}) {
      box.Run({alone});
    }
    // The first token's heads in each operation, and its KV.
    EXPECT_EQ(box.faults(), (Faults{{"non_finite", 4 * heads + 1}}));
  }
}

TEST_P(ListsTest, ANanInANormsWeightIsCounted) {
  Sandbox box(GetParam());
  Layers layers(box, 4, 1);
  Ops ops = {layers.V4Insert(), layers.Compress(4, 512), layers.Compress(4, 128)};
  *ops[0].mutable_qnorm_rope_kv_insert()->mutable_kv_norm_weight() =
      ops[1].compress().norm_weight();
  for (const int i : {1, 2})
    std::ranges::fill(box.Memory(ops[i].compress().norm_weight().region()).first(2),
                      Sandbox::kPoison);
  box.Run(ops);
  EXPECT_EQ(box.faults(), (Faults{{"non_finite", 4 + 1 + 1}}));
}

TEST(GroupsTest, OnlyIndependentOperationsShareAGroup) {
  Sandbox box("cpu");
  Layers layers(box, 4, 2);
  for (const Ops& ops : layers.All()) EXPECT_EQ(Groups(box, ops), 1);
  const v1::Operation insert = layers.V4Insert();
  EXPECT_EQ(Groups(box, {insert, insert}), 2);
  EXPECT_EQ(Groups(box, {insert, MakeOp("pack_query", {{"q_nope.output.name", "'q_out'"}})}), 2);
}

class ChecksTest : public testing::Test {
 protected:
  // The error of a list whose second operation is a good one with `change` made to it.
  std::string With(const std::function<void(v1::QNormRopeKvInsert&)>& change) {
    v1::Operation bad = good_;
    change(*bad.mutable_qnorm_rope_kv_insert());
    absl::Status status = box_.TryRun({good_, bad}).status();
    if (!status.ok()) box_.ExpectOnlyWritten(good_.qnorm_rope_kv_insert().view(), {});
    return status.ToString();
  }
  static auto Says(const std::string& message) {
    return testing::AllOf(StartsWith("INVALID_ARGUMENT"), HasSubstr(message));
  }

  Sandbox box_{"cpu"};
  v1::Operation good_ = Layers(box_, 8, 2).V4Insert();
};

TEST_F(ChecksTest, ErrorsNameTheFieldAndItsValue) {
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_shape(0, 7); }),
              Says("ops[1].kv has shape [7, 512], but ops[1].q has 8 tokens"));
  EXPECT_THAT(With([](auto& op) { op.mutable_q()->set_shape(2, 256); }),
              Says("ops[1].q has shape [8, 2, 256], but axis 2 must be 512"));
  EXPECT_THAT(With([](auto& op) { op.mutable_q()->set_shape(0, -1); }),
              Says("q has shape [-1, 2, 512]"));
  EXPECT_THAT(With([](auto& op) { op.mutable_q()->add_shape(1); }), Says("must have 3 axes"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_dtype(kFp16); }),
              Says("kv has dtype float16, but must be bfloat16"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_strides(0, 500); }),
              Says("kv has strides [500, 1], but its rows must be aligned to 16"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_strides(1, 0); }),
              Says("its last axis must be dense"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_strides(0, -512); }),
              Says("kv has stride -512 on axis 0"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_offset(16); }),
              Says("kv spans 8192 bytes from offset 16, but its region has 8192"));
  EXPECT_THAT(With([](auto& op) { op.mutable_kv()->set_offset(~uint64_t{0} - 7); }),
              Says("from offset 18446744073709551608"));
  EXPECT_THAT(With([](auto& op) {
                op.mutable_slots()->set_shape(0, 4);
                op.mutable_slots()->set_offset(4);
              }),
              Says("slots starts 4 bytes past a multiple of 8"));
  EXPECT_THAT(With([](auto& op) {
                op.mutable_slots()->set_shape(0, 9);
                op.mutable_slots()->set_strides(0, 0);
              }),
              Says("has 9 slots, but there are only 8 tokens"));
  EXPECT_THAT(With([](auto& op) { op.clear_positions(); }), Says("ops[1].positions is missing"));
  EXPECT_THAT(With([](auto& op) { op.set_padded_heads(1); }),
              Says("padded_heads is 1, but must be from 2 to 1024"));
  EXPECT_THAT(With([](auto& op) { op.clear_eps(); }), Says("eps is 0"));
  EXPECT_THAT(With([](auto& op) { op.set_kv_scale(2); }), Says("kv_scale is 2"));
  EXPECT_THAT(With([](auto& op) { op.mutable_q()->mutable_output()->set_op(1); }),
              Says("not an earlier output"));
  EXPECT_THAT(With([&](auto& op) { *op.mutable_view() = box_.AddView(PAGE_FORMAT_KV656, 1, 1); }),
              Says("view has format PAGE_FORMAT_KV656"));
  EXPECT_THAT(With([&](auto& op) {
                *op.mutable_view() = box_.AddView(PAGE_FORMAT_BF16, 8, 1);
                op.mutable_q()->set_dtype(kFp16);
                op.mutable_kv()->set_dtype(kFp16);
              }),
              Says("kv has dtype float16, but the rows"));
  EXPECT_THAT(With([](auto& op) { op.mutable_q()->set_region(999); }),
              StartsWith("NOT_FOUND: ops[1].q: "));
  EXPECT_THAT(box_.TryRun({v1::Operation()}).status().ToString(), Says("ops[0].kind is not set"));
}

TEST_F(ChecksTest, AnOutputMayBeItsInputButNotOverlapAnything) {
  const v1::Tensor wide = box_.Floats(kBf16, {8, 4, 512}, box_.Normals(8 * 4 * 512));
  const auto heads_from = [&](int first) {
    v1::Tensor two = wide;
    two.set_shape(1, 2);
    two.set_offset(first * 1024);
    return two;
  };
  const auto into = [&](const v1::Tensor& out) {
    return With([&](auto& op) {
      *op.mutable_q() = heads_from(0);
      *op.mutable_q_out() = out;
    });
  };
  v1::Tensor folded = heads_from(2), inline_out = heads_from(2);
  folded.set_strides(0, 512);
  inline_out.set_data("x");
  EXPECT_THAT(into(heads_from(1)), Says("ops[1].q_out overlaps ops[1].q"));
  EXPECT_THAT(into(folded), Says("overlaps itself"));
  EXPECT_THAT(into(inline_out), Says("cannot be inline"));
  EXPECT_THAT(into(heads_from(0)), "OK");
  EXPECT_THAT(into(heads_from(2)), "OK");
}

TEST_F(ChecksTest, RequestsAndIndicesMustBeAsMany) {
  const v1::Operation op =
      MakeOp("global_topk", {{"indices", box_.Integers(kInt32, {0, 0}, {2, 1})},
                             {"token_to_request", box_.Integers(kInt32, Ints(8))}});
  EXPECT_THAT(box_.TryRun({op}).status().ToString(),
              Says("token_to_request has shape [8], but ops[0].indices has 2 tokens"));
}

TEST_F(ChecksTest, EveryKindOfOperationHasACheck) {
  const auto& kinds = *v1::Operation::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < kinds.field_count(); ++i) {
    v1::Operation op;
    v1::Operation::GetReflection()->MutableMessage(&op, kinds.field(i));
    const absl::Status status = box_.TryRun({op}).status();
    EXPECT_THAT(status.message(), AllOf(StartsWith("ops[0]."), Not(HasSubstr("ops[0].kind"))))
        << kinds.field(i)->name();
  }
}

TEST_F(ChecksTest, EveryPageFormatHasOneType) {
  const auto& formats = *v1::PageFormat_descriptor();
  std::vector<kernels::PageFormat> ids;
  for (int i = 1; i < formats.value_count(); ++i)
    ids.push_back(static_cast<kernels::PageFormat>(formats.value(i)->number()));
  EXPECT_THAT(kernels::AllFormats::kIds, testing::UnorderedElementsAreArray(ids));
}

TEST_F(ChecksTest, AViewMustHoldItsRows) {
  const auto view = [&](v1::PageFormat format, int page_rows, int64_t pages,
                        const std::string& more) {
    try {
      return absl::StrCat(
          box_.Geometry(box_.AddView(format, page_rows, pages, more)).page_stride());
    } catch (const absl::BadStatusOrAccess& error) {
      return error.status().ToString();
    }
  };
  EXPECT_THAT(view(PAGE_FORMAT_KV584, 64, 1, ""), "37440");
  EXPECT_THAT(view(PAGE_FORMAT_KV584, 2, 1, ""), "1728");
  EXPECT_THAT(view(PAGE_FORMAT_INDEX_FP8, 64, 1, ""), "8448");
  EXPECT_THAT(view(PAGE_FORMAT_KV584, 64, 1, "page_stride: 36864"), Says("page_stride is 36864"));
  EXPECT_THAT(view(PAGE_FORMAT_KV584, 64, int64_t{1} << 25, ""), Says("pages is 33554432"));
  EXPECT_THAT(view(PAGE_FORMAT_KV584, 1, 1, "scale_rule: SCALE_RULE_LINEAR"),
              Says("scale_rule is SCALE_RULE_LINEAR"));
  EXPECT_THAT(view(PAGE_FORMAT_BF16, 1, 1, "width: 500"), Says("width is 500"));
}

}  // namespace
}  // namespace attnprep::tests
