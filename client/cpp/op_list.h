// Fills a model's templates with tensors.
#ifndef ATTNPREP_CLIENT_CPP_OP_LIST_H_
#define ATTNPREP_CLIENT_CPP_OP_LIST_H_

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <variant>

#include "absl/status/status.h"
#include "attnprep/v1/cache.pb.h"
#include "attnprep/v1/model.pb.h"

namespace attnprep {

// What fills a hole. docs/models.md lists the names.
using Value = std::variant<v1::Tensor, v1::BlockTable, uint32_t, uint64_t, float>;
using Values = std::map<std::string, Value, std::less<>>;

// Operations for one call or one stage of a plan.
struct OpList {
  // Appends `list`. The first of `values` is the call's, and the others are the batch's: see Hole.
  // After an error, which names the hole, this list is of no use.
  absl::Status Add(const v1::OpTemplate& list, const v1::Cache& cache,
                   std::initializer_list<const Values*> values);

  google::protobuf::RepeatedPtrField<v1::Operation> ops;
  // By the names of their holes.
  std::map<std::string, v1::OutputRef, std::less<>> outputs;
};

}  // namespace attnprep

#endif  // ATTNPREP_CLIENT_CPP_OP_LIST_H_
