// Weights in pages that move between an NVIDIA GPU and the host.
#pragma once

#include "runtime/pager.h"

namespace headrace {

// Where the driver cannot map host pages into a GPU's addresses, its pages do not move.
std::unique_ptr<Pager> make_cuda_pager(int index);

}  // namespace headrace
