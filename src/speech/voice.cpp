#include "headrace/voice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "speech/reader.h"
#include "speech/text/unicode.h"

namespace headrace {
namespace {

void require_within(const char* name, float value, float lowest, float highest) {
  if (value >= lowest && value <= highest) return;
  throw Error(fmt::format("The {} is {}, but must be from {} to {}.", name, value, lowest, highest));
}

// A step of 2^64 over the golden ratio, so that neighbouring seeds share no piece's noise.
uint64_t seed_of_piece(uint64_t seed, uint64_t position) { return seed + position * 0x9E3779B97F4A7C15; }

}  // namespace

struct Voice::State {
  // espeak-ng starts while the model loads.
  State(const std::string& name, const VoiceOptions& options)
      : pronouncer(name, options), model(pronouncer.files().model, options.model) {
    pronouncer.family().check(model);
    pronouncer.require_ready();
  }

  speech::Pronouncer pronouncer;
  Model model;
};

struct Speech::State {
  State(std::shared_ptr<Voice::State> voice, std::string text, SpeakOptions options)
      : voice(std::move(voice)),
        text(std::move(text)),
        options(std::move(options)),
        reader(this->voice->pronouncer, this->text),
        current(reader.next()) {}

  std::vector<float> speak(const speech::Piece& piece) const {
    const speech::Family& family = voice->pronouncer.family();
    Model& model = voice->model;
    RunOptions run{.poll = options.poll};
    if (options.seed) run.seed = seed_of_piece(*options.seed, position);
    const Model::Arrays outputs = model.run(family.inputs(family.ids(piece.phonemes), options, model), run);
    const std::span<const float> sound = outputs.at(model.outputs().at(0).name).values<float>();
    if (!std::all_of(sound.begin(), sound.end(), [](float sample) { return std::isfinite(sample); })) {
      throw Error(fmt::format(R"(The model gave samples that are not finite for "{}". {} may be damaged.)",
                              speech::to_utf8(piece.phonemes), voice->pronouncer.files().model.native()));
    }
    const bool pauses = piece.starts_sentence && position > 0;
    std::vector<float> samples(pauses ? std::lround(options.pause_seconds * static_cast<float>(family.sample_rate))
                                      : 0);
    samples.insert(samples.end(), sound.begin(), sound.end());
    return samples;
  }

  std::shared_ptr<Voice::State> voice;
  std::string text;
  SpeakOptions options;
  speech::Reader reader;
  std::optional<speech::Piece> current;
  uint64_t position = 0;
  double progress = 0;
  // Last, so that it is waited for before the reader goes. Shared, so that a failure is thrown on every later call.
  std::shared_future<std::optional<speech::Piece>> upcoming;
};

Speech::Speech(std::unique_ptr<State> state) : state_(std::move(state)) {}
Speech::~Speech() = default;
Speech::Speech(Speech&&) noexcept = default;
Speech& Speech::operator=(Speech&&) noexcept = default;

std::optional<std::vector<float>> Speech::next() {
  State& state = *state_;
  if (!state.current && state.upcoming.valid()) {
    state.current = state.upcoming.get();
    state.upcoming = {};
  }
  if (!state.current) {
    state.progress = 1;
    return std::nullopt;
  }
  if (!state.upcoming.valid())
    state.upcoming = std::async(std::launch::async, [&state] { return state.reader.next(); });
  std::vector<float> samples = state.speak(*state.current);
  state.progress = state.current->progress;
  state.current.reset();
  ++state.position;
  return samples;
}

double Speech::progress() const { return state_->progress; }

Voice::Voice(const std::string& name, const VoiceOptions& options) : state_(std::make_shared<State>(name, options)) {}

Speech Voice::stream(std::string text, const SpeakOptions& options) const {
  require_within("speed", options.speed, 0.25F, 4);
  require_within("pause", options.pause_seconds, 0, 60);
  require_within("noise", options.noise, 0, 2);
  return Speech(std::make_unique<Speech::State>(state_, std::move(text), options));
}

std::vector<float> Voice::speak(std::string text, const SpeakOptions& options) const {
  Speech speech = stream(std::move(text), options);
  std::vector<float> samples;
  while (const auto piece = speech.next()) samples.insert(samples.end(), piece->begin(), piece->end());
  return samples;
}

std::string Voice::phonemes(std::string_view text) const {
  speech::Reader reader(state_->pronouncer, text);
  std::string lines;
  while (const auto piece = reader.next()) lines += (lines.empty() ? "" : "\n") + speech::to_utf8(piece->phonemes);
  return lines;
}

int Voice::sample_rate() const { return state_->pronouncer.family().sample_rate; }
const std::vector<std::string>& Voice::speakers() const { return state_->pronouncer.family().speakers; }
const Model& Voice::model() const { return state_->model; }

}  // namespace headrace
