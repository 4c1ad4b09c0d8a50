#include "cases.h"

namespace headrace::bench {
namespace {

std::vector<CaseFamily>& families() {
  static std::vector<CaseFamily> registered;
  return registered;
}

}  // namespace

bool register_cases(CaseFamily family) {
  families().push_back(family);
  return true;
}

std::vector<Case> all_cases(DType dtype) {
  std::vector<Case> cases;
  for (const CaseFamily family : families()) {
    for (Case& one : family(dtype)) cases.push_back(std::move(one));
  }
  return cases;
}

}  // namespace headrace::bench
