// Kokoro v1.0: one model, a vocabulary, and for each voice a table of styles with a row for each length.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "speech/phonemes/kokoro_alphabet.h"
#include "speech/text/abbreviations.h"
#include "speech/text/unicode.h"
#include "speech/voices/family.h"

namespace headrace::speech {
namespace {

constexpr int64_t kStyleWidth = 256;
constexpr int64_t kStyleRows = 510;
constexpr size_t kStyleRowBytes = kStyleWidth * sizeof(float);

// A voice's name starts with its language and sex, as in bf_emma.
std::string language_of_style(const std::string& name) {
  constexpr std::pair<char, const char*> kLanguages[] = {{'b', "en"}, {'e', "es"}, {'f', "fr"},
                                                         {'h', "hi"}, {'i', "it"}, {'p', "pt-br"}};
  const char letter = name.size() > 3 && name[2] == '_' && (name[1] == 'f' || name[1] == 'm') ? name[0] : 'a';
  if (letter == 'j' || letter == 'z') {
    throw Error(
        fmt::format("{} is a {} voice, whose phonemes espeak-ng cannot supply. Choose another voice, or name "
                    "another language for this one to speak.",
                    name, letter == 'j' ? "Japanese" : "Chinese"));
  }
  for (const auto& [initial, language] : kLanguages) {
    if (letter == initial) return language;
  }
  return "en-us";
}

std::vector<float> read_styles(const std::filesystem::path& file) {
  const std::string bytes = read_small_file(file);
  if (bytes.starts_with("PK\x03\x04")) {
    throw Error(
        fmt::format("{} is an archive. Use one voice's raw .bin file, as in the voices folder of "
                    "onnx-community/Kokoro-82M-v1.0-ONNX.",
                    file.native()));
  }
  // The first release had a row or two more.
  const size_t rows = bytes.size() / kStyleRowBytes;
  if (bytes.size() % kStyleRowBytes != 0 || rows < kStyleRows || rows > kStyleRows + 2) {
    throw Error(fmt::format("{} has {} bytes, but a Kokoro voice has {}. Download it again.", file.native(),
                            bytes.size(), kStyleRows * kStyleRowBytes));
  }
  std::vector<float> styles(bytes.size() / sizeof(float));
  std::memcpy(styles.data(), bytes.data(), bytes.size());
  if (!std::all_of(styles.begin(), styles.end(), [](float value) { return std::isfinite(value); })) {
    throw Error(fmt::format("{} is not a Kokoro voice: it holds values that are not finite.", file.native()));
  }
  return styles;
}

std::map<char32_t, int64_t> read_vocabulary(const std::filesystem::path& file) {
  std::map<char32_t, int64_t> vocabulary;
  const nlohmann::json document = nlohmann::json::parse(read_small_file(file), nullptr, /*allow_exceptions=*/false);
  const nlohmann::json& holder = document.contains("model") ? document["model"] : document;
  if (holder.contains("vocab") && holder["vocab"].is_object()) {
    for (const auto& [phoneme, id] : holder["vocab"].items()) {
      if (id.is_number_integer() && id > 0) vocabulary[first_code_point(phoneme)] = id;
    }
  }
  if (!vocabulary.contains(' ')) {
    throw Error(
        fmt::format("{} does not hold Kokoro's vocabulary. Put the model's tokenizer.json there.", file.native()));
  }
  return vocabulary;
}

// Exports differ in the name of the ids and the type of the speed.
const TensorInfo* find_input(const Model& model, std::string_view names) {
  for (const TensorInfo& input : model.inputs()) {
    if (is_listed(input.name, names)) return &input;
  }
  return nullptr;
}

class Kokoro final : public Family {
 public:
  Kokoro(const VoiceFiles& files, const VoiceOptions& options)
      : model_file_(files.model), styles_(read_styles(files.style)), vocabulary_(read_vocabulary(files.config)) {
    sample_rate = 24000;
    language = options.language.empty() ? language_of_style(files.style.stem()) : options.language;
    speakers = styles_in(files.style.parent_path());
    if (speakers.size() == 1) speakers.clear();
    if (language_of(language) == Language::kEnglish) {
      accent_ = to_lower(language).find("en-us") != std::string::npos ? Accent::kAmerican : Accent::kBritish;
    }
  }

  char32_t mark_for(char32_t mark, bool /*ends_sentence*/) const override {
    return vocabulary_.contains(mark) ? mark : 0;
  }

  std::u32string spell(std::u32string_view ipa) const override {
    std::u32string phonemes = to_kokoro_alphabet(ipa, accent_);
    std::erase_if(phonemes, [&](char32_t c) { return !vocabulary_.contains(c); });
    return phonemes;
  }

  std::vector<int64_t> ids(std::u32string_view phonemes) const override {
    std::vector<int64_t> ids{0};
    for (const char32_t c : phonemes) ids.push_back(vocabulary_.at(c));
    ids.push_back(0);
    return ids;
  }

  void check(const Model& model) const override {
    if (model.inputs().size() == 3 && find_input(model, kIdsNames) && find_input(model, kStyleNames) &&
        find_input(model, "speed")) {
      return;
    }
    std::vector<std::string> names;
    for (const TensorInfo& input : model.inputs()) names.push_back(input.name);
    throw Error(fmt::format("{} is not Kokoro: its inputs are {}, not input_ids, style, speed.", model_file_.native(),
                            fmt::join(names, ", ")));
  }

  Model::Arrays inputs(std::span<const int64_t> ids, const SpeakOptions& options, const Model& model) const override {
    if (options.noise != 1) throw Error("Kokoro has no input for the noise. Leave it at 1.");
    Array speed = Array::of<float>({&options.speed, 1}, {1});
    if (find_input(model, "speed")->dtype == DType::kInt32) {
      const auto whole = static_cast<int32_t>(options.speed);
      if (static_cast<float>(whole) != options.speed) {
        throw Error(
            fmt::format("{} takes only whole speeds, not {}. Use the export in onnx-community/Kokoro-82M-v1.0-ONNX.",
                        model_file_.native(), options.speed));
      }
      speed = Array::of<int32_t>({&whole, 1}, {1});
    }
    const int64_t row = std::min(std::ssize(ids) - 2, kStyleRows - 1);
    const auto style = std::span(styles_).subspan(row * kStyleWidth, kStyleWidth);
    return {{find_input(model, kIdsNames)->name, Array::of(ids, {1, std::ssize(ids)})},
            {find_input(model, kStyleNames)->name, Array::of(style, {1, kStyleWidth})},
            {"speed", speed}};
  }

 private:
  static constexpr std::string_view kIdsNames = "input_ids tokens";
  static constexpr std::string_view kStyleNames = "style ref_s";

  std::filesystem::path model_file_;
  std::vector<float> styles_;
  std::map<char32_t, int64_t> vocabulary_;
  Accent accent_ = Accent::kNotEnglish;
};

}  // namespace

std::unique_ptr<Family> open_kokoro(const VoiceFiles& files, const VoiceOptions& options) {
  return std::make_unique<Kokoro>(files, options);
}

}  // namespace headrace::speech
