// Prints aligned columns.
#ifndef ATTNPREP_CLI_TABLE_H_
#define ATTNPREP_CLI_TABLE_H_

#include <cstdint>
#include <string>
#include <vector>

namespace attnprep::cli {

using Row = std::vector<std::string>;

std::string MiB(uint64_t bytes);

// After an empty line. Prints nothing for a table that has only its heading.
void PrintTable(const std::vector<Row>& rows);

}  // namespace attnprep::cli

#endif  // ATTNPREP_CLI_TABLE_H_
