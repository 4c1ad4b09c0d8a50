// libsndfile refuses to write WAV where it cannot seek back to the header, so this writes the header itself.
#include <fmt/core.h>

#include <bit>
#include <system_error>

#include "headrace/audio.h"
#include "os/output_stream.h"
#include "speech/audio/samples.h"

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little);

// Readers take the largest size to mean "until the stream ends".
constexpr uint32_t kUnknownSize = UINT32_MAX;

struct WavHeader {
  char riff[4] = {'R', 'I', 'F', 'F'};
  uint32_t riff_bytes = kUnknownSize;
  char wave_format[8] = {'W', 'A', 'V', 'E', 'f', 'm', 't', ' '};
  uint32_t format_bytes = 16;
  uint16_t is_pcm = 1;
  uint16_t channels = 1;
  uint32_t sample_rate = 0;
  uint32_t bytes_per_second = 0;
  uint16_t bytes_per_sample = 2;
  uint16_t bits_per_sample = 16;
  char data[4] = {'d', 'a', 't', 'a'};
  uint32_t data_bytes = kUnknownSize;
};
static_assert(sizeof(WavHeader) == 44);

class AudioStream final : public AudioWriter {
 public:
  AudioStream(int descriptor, bool is_wav, uint32_t sample_rate)
      : stream_(descriptor),
        is_wav_(is_wav),
        header_{.sample_rate = sample_rate, .bytes_per_second = 2 * sample_rate} {}

  void write(std::span<const float> samples) override try {
    if (is_wav_ && stream_.written_bytes() == 0) stream_.write(header_bytes());
    const std::vector<int16_t> rounded = speech::to_16_bits(samples);
    stream_.write(std::as_bytes(std::span(rounded)));
  } catch (const std::system_error& error) {
    fail(error.code());
  }

  // A stream that was redirected to a file gets its true length after all.
  void finish() override try {
    write({});
    if (!is_wav_ || stream_.written_bytes() >= kUnknownSize) return;
    header_.riff_bytes = stream_.written_bytes() - 8;
    header_.data_bytes = stream_.written_bytes() - sizeof(header_);
    stream_.try_to_rewrite_start(header_bytes());
  } catch (const std::system_error& error) {
    fail(error.code());
  }

 private:
  [[noreturn]] static void fail(const std::error_code& cause) {
    throw Error(cause == std::errc::broken_pipe ? "The program that was reading the audio has stopped."
                                                : fmt::format("Cannot write the audio: {}.", cause.message()));
  }

  std::span<const std::byte> header_bytes() const { return std::as_bytes(std::span(&header_, 1)); }

  os::OutputStream stream_;
  bool is_wav_;
  WavHeader header_;
};

}  // namespace

std::unique_ptr<AudioWriter> open_audio_stream(int descriptor, AudioFormat format, int sample_rate) {
  if (format != AudioFormat::kWav && format != AudioFormat::kRaw) {
    throw Error("Only WAV and raw audio can be streamed. Write FLAC or Ogg to a file.");
  }
  return std::make_unique<AudioStream>(descriptor, format == AudioFormat::kWav, sample_rate);
}

}  // namespace headrace
