// Piper's VITS voices, each described by a JSON file beside the model.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "headrace/text.h"
#include "speech/phonemes/espeak.h"
#include "speech/text/unicode.h"
#include "speech/voices/family.h"

namespace headrace::speech {
namespace {

using Json = nlohmann::json;
using Ids = std::vector<int64_t>;

constexpr int kMostSpeakers = 100'000;

class Piper final : public Family {
 public:
  Piper(const VoiceFiles& files, const VoiceOptions& options) : files_(files) {
    try {
      read(Json::parse(decode_text(read_small_file(files.config)).utf8));
    } catch (const std::exception& error) {
      const std::string_view cause = error.what();
      throw Error(fmt::format("{} cannot be used as a Piper voice's settings: {}", files.config.native(),
                              to_utf8(to_utf32(cause.substr(cause.starts_with('[') ? cause.find(' ') + 1 : 0)))));
    }
    speaker_ = static_cast<int64_t>(find_speaker(options.speaker, speakers));
    if (!options.language.empty()) language = options.language;
  }

  // Voices were trained on the marks at which espeak-ng ends a clause, and it takes a dash for a semicolon.
  char32_t mark_for(char32_t mark, bool ends_sentence) const override {
    if (mark == U'…') mark = ends_sentence ? '.' : ',';
    if (mark == U'—') mark = ';';
    if (mark == '(' || mark == ')') mark = ',';
    return is_one_of(mark, U",;:.!?") && ids_.contains({mark}) ? mark : 0;
  }

  std::u32string spell(std::u32string_view ipa) const override {
    std::u32string phonemes;
    for (const char32_t c : normalize(ipa, NormalForm::kNfd)) {
      const auto replacement = replacements_.find(c);
      phonemes += replacement == replacements_.end() ? std::u32string{c} : replacement->second;
    }
    std::erase_if(phonemes, [&](char32_t c) { return c == kTie || c == '_' || c == '$' || !alphabet_.contains(c); });
    return phonemes;
  }

  Ids ids(std::u32string_view phonemes) const override {
    Ids ids;
    const auto append = [&](const std::u32string& phoneme) {
      const auto known = ids_.find(phoneme);
      if (known != ids_.end()) ids.insert(ids.end(), known->second.begin(), known->second.end());
      return known != ids_.end();
    };
    append(U"^");
    append(U"_");
    while (!phonemes.empty()) {
      size_t length = 1;
      for (const std::u32string& cluster : clusters_) {
        if (phonemes.starts_with(cluster)) length = std::max(length, cluster.size());
      }
      if (append(std::u32string(phonemes.substr(0, length)))) append(U"_");
      phonemes.remove_prefix(length);
    }
    append(U"$");
    return ids;
  }

  void check(const Model& model) const override {
    std::set<std::string> names, wanted{"input", "input_lengths", "scales"};
    for (const TensorInfo& input : model.inputs()) names.insert(input.name);
    if (!speakers.empty() || names.contains("sid")) wanted.insert("sid");
    if (names != wanted) {
      throw Error(fmt::format("{} is not the Piper voice that {} describes: its inputs are {}, not {}.",
                              files_.model.native(), files_.config.filename().native(), fmt::join(names, ", "),
                              fmt::join(wanted, ", ")));
    }
  }

  Model::Arrays inputs(std::span<const int64_t> ids, const SpeakOptions& options, const Model& model) const override {
    const int64_t length = std::ssize(ids);
    const float scales[] = {noise_ * options.noise, length_ / options.speed, length_noise_ * options.noise};
    Model::Arrays inputs{{"input", Array::of(ids, {1, length})},
                         {"input_lengths", Array::of<int64_t>({&length, 1}, {1})},
                         {"scales", Array::of<float>(scales, {3})}};
    if (model.inputs().size() > inputs.size()) inputs["sid"] = Array::of<int64_t>({&speaker_, 1}, {1});
    return inputs;
  }

 private:
  static Json optional_part(const Json& config, const char* key) {
    return config.contains(key) && !config[key].is_null() ? config[key] : Json::object();
  }

  void read(const Json& config) {
    const std::string type = config.value("phoneme_type", "espeak");
    if (type != "espeak" && type != "PhonemeType.ESPEAK") {
      throw Error(fmt::format(R"(its phoneme_type is "{}", and only "espeak" is supported.)", type));
    }
    sample_rate = config.at("audio").at("sample_rate");
    if (sample_rate < 1000 || sample_rate > 384'000) throw Error(fmt::format("{} is no sample rate.", sample_rate));
    language = config.at("espeak").at("voice");
    const Json inference = optional_part(config, "inference");
    noise_ = inference.value("noise_scale", 0.667F);
    length_ = inference.value("length_scale", 1.0F);
    length_noise_ = inference.value("noise_w", 0.8F);
    if (!(length_ >= 0.1F && length_ <= 10)) throw Error(fmt::format("length_scale is {}, not 0.1 to 10.", length_));
    read_alphabet(config);
    read_speakers(config);
  }

  void read_alphabet(const Json& config) {
    for (const auto& [phoneme, ids] : config.at("phoneme_id_map").items()) {
      const std::u32string letters = to_utf32(phoneme);
      ids_[letters] = ids.get<Ids>();
      alphabet_.insert(letters.begin(), letters.end());
    }
    for (const char32_t c : {U'^', U'_', U'$', U' '}) {
      if (!ids_.contains({c})) throw Error(fmt::format(R"(phoneme_id_map lacks "{}".)", static_cast<char>(c)));
    }
    const auto joined = [](const Json& parts) {
      return to_utf32(fmt::format("{}", fmt::join(parts.get<std::vector<std::string>>(), "")));
    };
    const Json replacements = optional_part(config, "phoneme_map");
    for (const auto& [phoneme, parts] : replacements.items()) replacements_[first_code_point(phoneme)] = joined(parts);
    for (const Json& parts : optional_part(config, "vowel_clusters")) clusters_.push_back(joined(parts));
  }

  void read_speakers(const Json& config) {
    const int count = config.value("num_speakers", 1);
    if (count > kMostSpeakers) throw Error(fmt::format("it has {} speakers; the limit is {}.", count, kMostSpeakers));
    if (count <= 1) return;
    for (int id = 0; id < count; ++id) speakers.push_back(std::to_string(id));
    const Json names = optional_part(config, "speaker_id_map");
    for (const auto& [name, id] : names.items()) {
      if (id < 0 || id >= count) throw Error(fmt::format(R"(speaker "{}" is not among its {}.)", name, count));
      speakers[id.get<size_t>()] = name;
    }
  }

  VoiceFiles files_;
  std::map<std::u32string, Ids> ids_;
  std::set<char32_t> alphabet_;
  std::map<char32_t, std::u32string> replacements_;
  std::vector<std::u32string> clusters_;  // Vowels that share one id.
  float noise_ = 0, length_ = 0, length_noise_ = 0;
  int64_t speaker_ = 0;
};

}  // namespace

std::unique_ptr<Family> open_piper(const VoiceFiles& files, const VoiceOptions& options) {
  return std::make_unique<Piper>(files, options);
}

}  // namespace headrace::speech
