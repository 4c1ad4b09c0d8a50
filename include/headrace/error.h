// The exceptions.
#pragma once

#include "core/error.h"
