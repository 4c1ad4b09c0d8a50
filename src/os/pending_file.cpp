#include "os/pending_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <random>

#include "core/error.h"

namespace headrace::os {

namespace fs = std::filesystem;

PendingFile::PendingFile(const fs::path& target) : target_(target) {
  // Through any link, so that the link stays one.
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(target, error), error);
  if (error) fail(error.message());
  target_ = resolved;
  struct stat old;
  const bool exists = stat(target_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) fail("it exists and is not a plain file");

  temporary_ = target_.parent_path() / fmt::format(".headrace-{:08x}.partial", std::random_device()());
  if (fs::exists("/proc/self/fd", error)) {
    descriptor_ = Descriptor(open(target_.parent_path().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
  }
  if (!descriptor_) {
    const int named = open(temporary_.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    if (named < 0) fail(describe_errno());
    descriptor_ = Descriptor(named);
    has_name_ = true;
  }
  if (exists) fchmod(descriptor(), old.st_mode & 0777);
}

PendingFile::~PendingFile() {
  if (has_name_) unlink(temporary_.c_str());
}

void PendingFile::rewind() const {
  if (lseek(descriptor(), 0, SEEK_SET) != 0) fail(describe_errno());
}

void PendingFile::commit() {
  if (fsync(descriptor()) != 0) fail(describe_errno());
  if (!has_name_) {
    const std::string self = fmt::format("/proc/self/fd/{}", descriptor());
    if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) fail(describe_errno());
    has_name_ = true;
  }
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail(describe_errno());
  has_name_ = false;
}

void PendingFile::fail(const std::string& cause) const {
  throw Error(fmt::format("Cannot write {}: {}.", target_.native(), cause));
}

}  // namespace headrace::os
