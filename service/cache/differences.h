#ifndef ATTNPREP_SERVICE_CACHE_DIFFERENCES_H_
#define ATTNPREP_SERVICE_CACHE_DIFFERENCES_H_

#include <string>

#include "google/protobuf/util/message_differencer.h"

namespace attnprep::service {

// A line for each field in which two messages differ, cut to fit an error. Empty if they are equal.
inline std::string Differences(const google::protobuf::Message& from,
                               const google::protobuf::Message& to) {
  std::string differences;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.set_message_field_comparison(
        google::protobuf::util::MessageDifferencer::EQUIVALENT);
    differencer.ReportDifferencesToString(&differences);
    differencer.Compare(from, to);
  }
  return differences.substr(0, 2000);
}

}  // namespace attnprep::service

#endif  // ATTNPREP_SERVICE_CACHE_DIFFERENCES_H_
