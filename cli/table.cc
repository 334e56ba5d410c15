#include "cli/table.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace attnprep::cli {

std::string MiB(uint64_t bytes) {
  return absl::StrFormat("%.1f", static_cast<double>(bytes) / (1 << 20));
}

void PrintTable(const std::vector<Row>& rows) {
  if (rows.size() < 2) return;
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  absl::PrintF("\n");
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) absl::PrintF("%-*s  ", widths[i], row[i]);
    absl::PrintF("%s\n", row.back());
  }
}

}  // namespace attnprep::cli
