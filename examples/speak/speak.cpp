// Reads standard input aloud into an audio file: echo Hello | speak en_US-ljspeech-medium hello.wav
#include <headrace/audio.h>
#include <headrace/text.h>
#include <headrace/voice.h>

#include <iostream>
#include <iterator>

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: speak VOICE OUT.{wav,flac,ogg} < TEXT\n";
    return 2;
  }
  try {
    const headrace::Voice voice(arguments[1]);
    const std::filesystem::path file = arguments[2];
    const auto writer =
        headrace::open_audio_file(file, headrace::audio_format(file.extension().native()), voice.sample_rate());

    const std::string bytes(std::istreambuf_iterator<char>(std::cin), {});
    headrace::SpeakOptions options;
    options.seed = 0;
    headrace::Speech speech = voice.stream(headrace::decode_text(bytes).utf8, options);
    while (const auto samples = speech.next()) writer->write(*samples);
    writer->finish();
  } catch (const headrace::Error& error) {
    std::cerr << "speak: " << error.what() << '\n';
    return 1;
  }
}
