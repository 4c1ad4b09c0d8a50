// Turns the bytes of a text file into UTF-8.
#pragma once

#include <string>
#include <string_view>

#include "headrace/error.h"
#include "headrace/export.h"

namespace headrace {

struct DecodedText {
  std::string utf8;
  std::string encoding;  // What the bytes were read as.
};

// Recognises UTF-8, UTF-16, UTF-32 with a byte order mark, and Windows-1252; `encoding` names any other that iconv
// knows. Throws Error, naming the line, for bytes that are none of these.
HEADRACE_API DecodedText decode_text(std::string_view bytes, const std::string& encoding = {});

}  // namespace headrace
