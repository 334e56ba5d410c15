#ifndef ATTNPREP_RUNTIME_OPS_DTYPE_H_
#define ATTNPREP_RUNTIME_OPS_DTYPE_H_

#include <algorithm>
#include <string_view>

#include "attnprep/v1/tensor.pb.h"

namespace attnprep::runtime {

struct DataTypeInfo {
  v1::DataType dtype;
  std::string_view name;
  int bytes;  // 0 for an unknown type.
};

inline constexpr DataTypeInfo kDataTypes[] = {
    {v1::DATA_TYPE_UINT8, "uint8", 1},     {v1::DATA_TYPE_BOOL, "bool", 1},
    {v1::DATA_TYPE_INT32, "int32", 4},     {v1::DATA_TYPE_INT64, "int64", 8},
    {v1::DATA_TYPE_FLOAT16, "float16", 2}, {v1::DATA_TYPE_BFLOAT16, "bfloat16", 2},
    {v1::DATA_TYPE_FLOAT32, "float32", 4}, {v1::DATA_TYPE_FLOAT8_E4M3, "float8_e4m3", 1},
};

constexpr DataTypeInfo Describe(v1::DataType dtype) {
  const DataTypeInfo* found = std::ranges::find(kDataTypes, dtype, &DataTypeInfo::dtype);
  return found != std::end(kDataTypes) ? *found : DataTypeInfo{dtype, "unspecified", 0};
}

}  // namespace attnprep::runtime

#endif  // ATTNPREP_RUNTIME_OPS_DTYPE_H_
