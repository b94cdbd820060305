#include "control/mail.h"

#include <utility>

#include "control/frames.h"

namespace perseus {

void Mail::send(int to, Letter::Topic topic, std::string_view body) {
  std::lock_guard lock(mutex_);
  if (is_closed_) return;
  do {
    const std::string_view part = body.substr(0, Frame::kLargestLetter);
    body.remove_prefix(part.size());
    outgoing_.push_back({topology_.rank(), to, topic, body.empty(), std::string(part)});
  } while (!body.empty());
  control_.ring();
}

void Mail::receive(const Letter& letter) {
  begun_[letter.from] += letter.body;
  if (!letter.is_last) return;
  const auto whole = begun_.extract(letter.from);
  if (const Reader& read = readers_[letter.topic]) read(letter.from, whole.mapped());
}

std::vector<Letter> Mail::take_outgoing() {
  std::lock_guard lock(mutex_);
  return std::exchange(outgoing_, {});
}

void Mail::close() {
  std::lock_guard lock(mutex_);
  is_closed_ = true;
  outgoing_.clear();
}

}  // namespace perseus
