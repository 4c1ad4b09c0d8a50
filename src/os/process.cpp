#include "os/process.h"

#include <pthread.h>

#include <fstream>

namespace headrace::os {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

void call_before_forks(void (*prepare)()) { pthread_atfork(prepare, nullptr, nullptr); }

void call_in_forked_children(void (*start)()) { pthread_atfork(nullptr, nullptr, start); }

}  // namespace headrace::os
