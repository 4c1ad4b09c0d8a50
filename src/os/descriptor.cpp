#include "os/descriptor.h"

#include <unistd.h>

namespace headrace::os {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

}  // namespace headrace::os
