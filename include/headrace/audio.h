// Writes mono audio to a file or a pipe, piece by piece.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "headrace/error.h"
#include "headrace/export.h"

namespace headrace {

// Ogg holds Vorbis. The others hold 16-bit samples, and raw is those alone, little-endian.
enum class AudioFormat { kWav, kFlac, kOgg, kRaw };

// From "wav", "flac", "ogg" or "raw", in either case, with or without a leading dot.
HEADRACE_API AudioFormat audio_format(std::string_view name);

class HEADRACE_API AudioWriter {
 public:
  virtual ~AudioWriter() = default;
  // Samples outside [-1, 1] are clipped.
  virtual void write(std::span<const float> samples) = 0;
  virtual void finish() = 0;
};

// The file appears, or replaces an older one, only in finish(). A writer dropped before that leaves no trace.
HEADRACE_API std::unique_ptr<AudioWriter> open_audio_file(const std::filesystem::path& file, AudioFormat format,
                                                          int sample_rate);

// Sends each piece to a file descriptor at once, as WAV of unknown length or raw. The descriptor stays open.
HEADRACE_API std::unique_ptr<AudioWriter> open_audio_stream(int descriptor, AudioFormat format, int sample_rate);

}  // namespace headrace
