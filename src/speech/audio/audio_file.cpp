#include <fmt/core.h>
#include <sndfile.h>

#include "headrace/audio.h"
#include "os/library.h"
#include "os/pending_file.h"
#include "speech/audio/samples.h"
#include "speech/text/unicode.h"

namespace headrace {
namespace {

// WAV counts its bytes in 32 bits, which last for about 25 hours.
constexpr int64_t kMostWavSamples = (int64_t{1} << 31) - 1024;
// Vorbis puts each call's samples on the stack.
constexpr size_t kBlockSamples = 16384;

// Loaded on first use, so that the rest of Headrace neither needs it and its seven codecs nor waits for them.
struct Sndfile {
  template <class Function>
  Function* find(const char* name) const {
    void* function = library.find(name);
    if (function) return reinterpret_cast<Function*>(function);
    throw Error(
        "Audio files need the library libsndfile.so.1, which cannot be loaded. Install it (on Debian or Ubuntu: sudo "
        "apt-get install libsndfile1), or stream WAV to standard output.");
  }

  os::Library library = os::Library::load("libsndfile.so.1");
  decltype(sf_open_fd)* open = find<decltype(sf_open_fd)>("sf_open_fd");
  decltype(sf_read_short)* read = find<decltype(sf_read_short)>("sf_read_short");
  decltype(sf_write_short)* write = find<decltype(sf_write_short)>("sf_write_short");
  decltype(sf_error)* error = find<decltype(sf_error)>("sf_error");
  decltype(sf_strerror)* describe = find<decltype(sf_strerror)>("sf_strerror");
  decltype(sf_close)* close = find<decltype(sf_close)>("sf_close");
};

const Sndfile& sndfile() {
  static const Sndfile functions;
  return functions;
}

using Sound = std::unique_ptr<SNDFILE, decltype(sf_close)*>;

int sndfile_format(AudioFormat format) {
  switch (format) {
    case AudioFormat::kWav: return SF_FORMAT_WAV | SF_FORMAT_PCM_16;
    case AudioFormat::kFlac: return SF_FORMAT_FLAC | SF_FORMAT_PCM_16;
    case AudioFormat::kOgg: return SF_FORMAT_OGG | SF_FORMAT_VORBIS;
    default: return SF_FORMAT_RAW | SF_FORMAT_PCM_16 | SF_ENDIAN_LITTLE;
  }
}

class AudioFile final : public AudioWriter {
 public:
  AudioFile(std::filesystem::path path, AudioFormat format, int sample_rate)
      : path_(std::move(path)), info_{.samplerate = sample_rate, .channels = 1, .format = sndfile_format(format)} {
    start();
  }

  void write(std::span<const float> samples) override {
    require_open();
    const bool is_wav = (info_.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_WAV;
    if (is_wav && samples_ + std::ssize(samples) > kMostWavSamples) move_to_rf64();
    for (size_t done = 0; done < samples.size(); done += kBlockSamples) {
      append(speech::to_16_bits(samples.subspan(done, std::min(kBlockSamples, samples.size() - done))));
    }
    samples_ += std::ssize(samples);
  }

  void finish() override {
    require_open();
    close();
    file_->commit();
  }

 private:
  void require_open() const {
    if (!sound_) file_->fail("it has been finished, or has failed before");
  }

  Sound open(int mode, SF_INFO info) const {
    Sound sound(sndfile().open(file_->descriptor(), mode, &info, SF_FALSE), sndfile().close);
    if (!sound) file_->fail(sndfile().describe(nullptr));
    return sound;
  }

  void start() {
    file_ = std::make_unique<os::PendingFile>(path_);
    sound_ = open(SFM_WRITE, info_);
  }

  void append(std::span<const int16_t> samples) {
    const sf_count_t written = sndfile().write(sound_.get(), samples.data(), std::ssize(samples));
    if (written == std::ssize(samples) && sndfile().error(sound_.get()) == SF_ERR_NO_ERROR) return;
    std::string cause = sndfile().describe(sound_.get());
    sound_.reset();
    file_->fail(cause.erase(cause.find_last_not_of('.') + 1));
  }

  void close() {
    // The codecs write their last block here, and libsndfile does not pass a failure on.
    errno = 0;
    const int status = sndfile().close(sound_.release());
    if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO) file_->fail(os::describe_errno());
    if (status != 0) file_->fail("it could not be closed");
  }

  // RF64 is WAV with 64-bit sizes. Fewer programs read it, so only a file that needs it gets it.
  void move_to_rf64() {
    close();
    file_->rewind();
    Sound so_far = open(SFM_READ, {});
    const std::unique_ptr<os::PendingFile> old_file = std::move(file_);
    const Sound source = std::move(so_far);
    info_.format = SF_FORMAT_RF64 | SF_FORMAT_PCM_16;
    start();
    std::vector<int16_t> block(kBlockSamples);
    int64_t copied = 0;
    while (const sf_count_t count = sndfile().read(source.get(), block.data(), std::ssize(block))) {
      append(std::span(block).first(count));
      copied += count;
    }
    if (copied == samples_) return;
    sound_.reset();
    file_->fail("what was written so far could not be read back");
  }

  std::filesystem::path path_;
  SF_INFO info_;
  int64_t samples_ = 0;
  std::unique_ptr<os::PendingFile> file_;
  Sound sound_{nullptr, nullptr};
};

}  // namespace

AudioFormat audio_format(std::string_view name) {
  const std::string plain = speech::to_lower(name.substr(name.starts_with('.')));
  if (plain == "wav") return AudioFormat::kWav;
  if (plain == "flac") return AudioFormat::kFlac;
  if (plain == "ogg" || plain == "oga") return AudioFormat::kOgg;
  if (plain == "raw" || plain == "pcm") return AudioFormat::kRaw;
  throw Error(fmt::format(R"("{}" is not an audio format that Headrace writes. Use wav, flac, ogg or raw.)", name));
}

std::unique_ptr<AudioWriter> open_audio_file(const std::filesystem::path& file, AudioFormat format, int sample_rate) {
  return std::make_unique<AudioFile>(file, format, sample_rate);
}

}  // namespace headrace
