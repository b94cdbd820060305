#include "control/frames.h"

#include <cstring>

#include "support/serial.h"

namespace perseus {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

constexpr size_t kHeaderBytes = 2 * sizeof(uint32_t);
constexpr size_t kAddressBytes = 2 * sizeof(int32_t) + 2;  // what comes before a letter's body

bool carries_tickets(uint32_t type) { return type == Frame::kReady || type == Frame::kDecided; }

bool is_valid(uint32_t type, size_t length) {
  if (length > Frame::kLargestBody) return false;
  if (carries_tickets(type)) return length > 0 && length % sizeof(Ticket) == 0;
  if (type == Frame::kInquiry) return length == sizeof(Inquiry);
  if (type == Frame::kLetter) return length >= kAddressBytes;
  return type == Frame::kFailure || (type == Frame::kHeartbeat && length == 0);
}

std::string body_of(const Frame& frame) {
  if (carries_tickets(frame.type)) {
    return {reinterpret_cast<const char*>(frame.tickets.data()),
            frame.tickets.size() * sizeof(Ticket)};
  }
  if (frame.type == Frame::kInquiry) {
    return {reinterpret_cast<const char*>(&frame.inquiry), sizeof frame.inquiry};
  }
  Writer fields;
  if (frame.type == Frame::kLetter) {
    fields.number(frame.letter.from);
    fields.number(frame.letter.to);
    fields.number(frame.letter.topic);
    fields.number(frame.letter.is_last);
    return fields.bytes() + frame.letter.body;
  }
  if (frame.type != Frame::kFailure) return "";
  fields.number(frame.failure.kind);
  fields.number(frame.failure.rank);
  fields.text(frame.failure.host);
  return (fields.bytes() + frame.failure.text).substr(0, Frame::kLargestBody);
}

Failure parse_failure(std::string_view body) {
  try {
    Reader in(body);
    const Failure failure{in.number<Failure::Kind>(), in.number<int32_t>(), in.text(), in.rest()};
    if (failure.kind < Failure::kKindCount && failure.rank >= Failure::kNobody) return failure;
  } catch (const std::runtime_error&) {
    // It ends too early, which is as bad.
  }
  throw BadFrame("a malformed report of a failure");
}

Letter parse_letter(std::string_view body) {
  Reader in(body);
  const auto from = in.number<int32_t>(), to = in.number<int32_t>();
  const auto topic = in.number<Letter::Topic>();
  const auto is_last = in.number<uint8_t>();
  if (topic >= Letter::kTopicCount || is_last > 1) throw BadFrame("a malformed letter");
  return {from, to, topic, is_last == 1, in.rest()};
}

}  // namespace

std::string encode(const Frame& frame) {
  const std::string body = body_of(frame);
  Writer header;
  header.number<uint32_t>(frame.type);
  header.number(static_cast<uint32_t>(body.size()));
  return std::string(header.bytes()).append(body);
}

void FrameParser::feed(std::string_view bytes) {
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  buffer_.append(bytes);
}

std::optional<Frame> FrameParser::next() {
  const std::string_view rest = std::string_view(buffer_).substr(consumed_);
  if (rest.size() < kHeaderBytes) return std::nullopt;
  Reader header(rest);
  const auto type = header.number<uint32_t>();
  const size_t length = header.number<uint32_t>();
  if (!is_valid(type, length)) {
    throw BadFrame("a control message of type " + std::to_string(type) + " and " +
                   std::to_string(length) + " bytes");
  }
  if (rest.size() < kHeaderBytes + length) return std::nullopt;
  consumed_ += kHeaderBytes + length;

  const std::string_view body = rest.substr(kHeaderBytes, length);
  Frame frame{static_cast<Frame::Type>(type)};
  if (carries_tickets(type)) {
    frame.tickets.resize(length / sizeof(Ticket));
    std::memcpy(frame.tickets.data(), body.data(), length);
  } else if (type == Frame::kFailure) {
    frame.failure = parse_failure(body);
  } else if (type == Frame::kInquiry) {
    std::memcpy(&frame.inquiry, body.data(), length);
  } else if (type == Frame::kLetter) {
    frame.letter = parse_letter(body);
  }
  return frame;
}

}  // namespace perseus
