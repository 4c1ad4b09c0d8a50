// Element types.
#pragma once

#include "core/dtype.h"
