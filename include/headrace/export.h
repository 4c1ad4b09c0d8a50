// Marks what libheadrace.so exports. Everything else is built hidden.
#pragma once

#define HEADRACE_API __attribute__((visibility("default")))
