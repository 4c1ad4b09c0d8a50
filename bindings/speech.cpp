#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "headrace/audio.h"
#include "headrace/text.h"
#include "headrace/voice.h"
#include "speech/reader.h"

namespace headrace {
namespace {

using Strings = std::vector<std::string>;
using Samples = nb::ndarray<nb::numpy, float, nb::ndim<1>>;

Samples to_numpy(std::vector<float> samples) {
  auto* held = new std::vector<float>(std::move(samples));
  const nb::capsule owner(held, [](void* data) noexcept { delete static_cast<std::vector<float>*>(data); });
  return {held->data(), {held->size()}, owner};
}

std::optional<std::vector<float>> next_without_gil(Speech& speech) {
  const nb::gil_scoped_release released;
  return speech.next();
}

void bind_text(nb::module_& module) {
  module.def("decode_text", [](const nb::bytes& bytes, const std::string& encoding) {
    DecodedText text = decode_text({bytes.c_str(), bytes.size()}, encoding);
    return std::pair(std::move(text.utf8), std::move(text.encoding));
  });
  module.def("missing_voice_files", [](const std::filesystem::path& name, const std::string& speaker) {
    std::optional<std::pair<std::string, Strings>> missing;
    try {
      speech::find_voice(name, speaker);
    } catch (const NotDownloadedError& error) {
      missing = {error.repository, error.files};
    }
    return missing;
  });

  nb::class_<speech::Pronouncer>(module, "Pronouncer")
      .def("__init__",
           [](speech::Pronouncer* self, const std::filesystem::path& name) { new (self) speech::Pronouncer(name, {}); })
      .def_prop_ro("files",
                   [](const speech::Pronouncer& self) {
                     return std::vector{self.files().model, self.files().config, self.files().style};
                   })
      .def("ids", [](speech::Pronouncer& self, const std::string& text) {
        std::vector<std::vector<int64_t>> ids;
        speech::Reader reader(self, text);
        while (const auto piece = reader.next()) ids.push_back(self.family().ids(piece->phonemes));
        return ids;
      });
}

void bind_audio(nb::module_& module) {
  nb::class_<AudioWriter>(module, "AudioWriter")
      .def_static("to_file", [](const std::filesystem::path& file, const std::string& format,
                                int sample_rate) { return open_audio_file(file, audio_format(format), sample_rate); })
      .def_static("to_stream",
                  [](int descriptor, const std::string& format, int sample_rate) {
                    return open_audio_stream(descriptor, audio_format(format), sample_rate);
                  })
      .def("finish", &AudioWriter::finish, WithoutGil());
}

void bind_voice(nb::module_& module) {
  nb::class_<Speech>(module, "Speech")
      .def_prop_ro("progress", &Speech::progress)
      .def("next",
           [](Speech& self) -> std::optional<Samples> {
             std::optional<std::vector<float>> samples = next_without_gil(self);
             if (!samples) return std::nullopt;
             return to_numpy(std::move(*samples));
           })
      .def(
          "write_next",
          [](Speech& self, AudioWriter& writer) -> std::optional<size_t> {
            const std::optional<std::vector<float>> samples = self.next();
            if (!samples) return std::nullopt;
            writer.write(*samples);
            return samples->size();
          },
          WithoutGil());

  nb::class_<Voice>(module, "Voice")
      .def(
          "__init__",
          [](Voice* self, const std::filesystem::path& name, const std::string& speaker, const std::string& language,
             const std::string& device, int threads, bool allow_tf32) {
            new (self) Voice(name, {speaker, language, {device, threads, allow_tf32}});
          },
          WithoutGil())
      .def(
          "stream",
          [](const Voice& self, std::string text, float speed, std::optional<uint64_t> seed, float pause, float noise) {
            return self.stream(std::move(text), {speed, seed, pause, noise, interrupt_poll()});
          },
          nb::arg("text"), nb::arg("speed"), nb::arg("seed").none(), nb::arg("pause"), nb::arg("noise"), WithoutGil())
      .def(
          "phonemes", [](const Voice& self, const std::string& text) { return self.phonemes(text); }, WithoutGil())
      .def_prop_ro("sample_rate", &Voice::sample_rate)
      .def_prop_ro("speakers", &Voice::speakers)
      .def_prop_ro("device", [](const Voice& self) { return self.model().device(); });
}

}  // namespace

void bind_speech(nb::module_& module) {
  bind_text(module);
  bind_audio(module);
  bind_voice(module);
}

}  // namespace headrace
