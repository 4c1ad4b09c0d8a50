// Reads the cache that huggingface_hub keeps, so that a downloaded voice needs neither Python nor a network.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace headrace::speech {

// The cached copy of each file. Throws NotDownloadedError, with those that have none.
std::vector<std::filesystem::path> find_in_hub_cache(const std::string& repository,
                                                     const std::vector<std::string>& files);

}  // namespace headrace::speech
