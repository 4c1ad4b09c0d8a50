// libsndfile refuses to write WAV where it cannot seek back to the header, so this writes the header itself.
#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>

#include <bit>

#include "headrace/audio.h"
#include "speech/audio/samples.h"
#include "speech/descriptor.h"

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
      : descriptor_(descriptor),
        is_wav_(is_wav),
        header_{.sample_rate = sample_rate, .bytes_per_second = 2 * sample_rate} {}

  void write(std::span<const float> samples) override {
    if (is_wav_ && sent_bytes_ == 0) send(std::as_bytes(std::span(&header_, 1)));
    const std::vector<int16_t> rounded = speech::to_16_bits(samples);
    send(std::as_bytes(std::span(rounded)));
  }

  // A stream that was redirected to a file gets its true length after all.
  void finish() override {
    write({});
    const off_t start = lseek(descriptor_, 0, SEEK_CUR) - sent_bytes_;
    if (!is_wav_ || start < 0 || sent_bytes_ >= kUnknownSize || (fcntl(descriptor_, F_GETFL) & O_APPEND)) return;
    header_.riff_bytes = sent_bytes_ - 8;
    header_.data_bytes = sent_bytes_ - sizeof(header_);
    if (pwrite(descriptor_, &header_, sizeof(header_), start) < 0) fail();
  }

 private:
  [[noreturn]] static void fail() {
    throw Error(errno == EPIPE ? "The program that was reading the audio has stopped."
                               : fmt::format("Cannot write the audio: {}.", speech::describe_errno()));
  }

  void send(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
      if (count >= 0) {
        bytes = bytes.subspan(count);
        sent_bytes_ += count;
      } else if (errno == EAGAIN) {
        pollfd room{.fd = descriptor_, .events = POLLOUT};
        poll(&room, 1, -1);
      } else if (errno != EINTR) {
        fail();
      }
    }
  }

  int descriptor_;
  bool is_wav_;
  WavHeader header_;
  int64_t sent_bytes_ = 0;
};

}  // namespace

std::unique_ptr<AudioWriter> open_audio_stream(int descriptor, AudioFormat format, int sample_rate) {
  if (format != AudioFormat::kWav && format != AudioFormat::kRaw) {
    throw Error("Only WAV and raw audio can be streamed. Write FLAC or Ogg to a file.");
  }
  return std::make_unique<AudioStream>(descriptor, format == AudioFormat::kWav, sample_rate);
}

}  // namespace headrace
