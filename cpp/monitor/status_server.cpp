#include "monitor/status_server.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <utility>

#include "monitor/status_lines.h"
#include "support/log.h"
#include "support/serial.h"
#include "support/threads.h"

namespace perseus {
namespace {

constexpr size_t kMostClients = 16;

Descriptor listen_at(const std::string& name) {
  Descriptor listener = adopt_or_throw(
      socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "making a socket");
  sockaddr_un address{AF_UNIX, {}};
  const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  if (bind(listener.get(), reinterpret_cast<sockaddr*>(&address),
           offsetof(sockaddr_un, sun_path) + 1 + length) != 0 ||
      listen(listener.get(), kMostClients) != 0) {
    throw std::system_error(errno, std::generic_category(), "listening");
  }
  return listener;
}

bool is_own_user(int socket) {
  ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

StatusServer::StatusServer(const Topology& topology, Mail& mail, const std::string& name,
                           StackSource stacks)
    : topology_(topology), mail_(mail), stacks_(std::move(stacks)) {
  if (name.empty()) return;
  wakeup_.emplace();
  try {
    listener_ = listen_at(name);
  } catch (const std::system_error& error) {
    log_warning("`perseus status` cannot reach the job through " + topology.who(topology.rank()) +
                ": " + error.what());
  }
  for (const Letter::Topic topic : {Letter::kStatusQuestion, Letter::kStatusAnswer}) {
    mail.subscribe(topic, [this, topic](int from, const std::string& body) {
      std::lock_guard lock(mutex_);
      inbox_.push_back({from, topology_.rank(), topic, true, body});
      wakeup_->ring();
    });
  }
  thread_ = start_thread("perseus-status", [this] { run(); });
}

// The control thread must have ended.
void StatusServer::stop() {
  if (!thread_.joinable()) return;
  stopping_.store(true);
  wakeup_->ring();
  thread_.join();
  clients_.clear();
  listener_ = {};
  wakeup_.reset();
}

void StatusServer::run() {
  while (!stopping_.load()) {
    try {
      wait_for_events();
      accept_client();
      read_mail();
      for (auto each = clients_.begin(); each != clients_.end();) {
        each = serve(each->first, each->second) ? std::next(each) : clients_.erase(each);
      }
    } catch (const std::exception&) {
      clients_.clear();  // for lack of memory or descriptors, which the job needs more
      std::this_thread::sleep_for(kWatchInterval);
    }
  }
}

void StatusServer::wait_for_events() {
  std::vector<pollfd> watched{{wakeup_->fd(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const auto& [id, client] : clients_) {
    const auto wanted = static_cast<short>(POLLIN | (client.unsent.empty() ? 0 : POLLOUT));
    watched.push_back({client.socket.get(), wanted, 0});
  }
  poll(watched.data(), watched.size(), -1);
  eventfd_t ignored;
  eventfd_read(wakeup_->fd(), &ignored);
}

void StatusServer::accept_client() {
  if (listener_.get() < 0) return;
  const int fd = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (fd < 0 && would_block()) return;
  Descriptor socket = adopt_or_throw(fd, "accepting");
  if (!is_own_user(fd)) return;
  if (clients_.size() >= kMostClients) clients_.erase(clients_.begin());
  clients_.emplace(++client_count_, Client{std::move(socket)});
}

// Returns whether the client is still there.
bool StatusServer::serve(uint64_t id, Client& client) {
  char request;
  const ssize_t count = recv(client.socket.get(), &request, 1, 0);
  if (count == 0 || (count < 0 && !would_block()) || (count > 0 && client.has_asked)) return false;
  if (count > 0) {
    client.has_asked = true;
    Writer question;
    question.number(id);
    question.number(request == '1');
    for (int rank = 0; rank < topology_.size(); ++rank) {
      if (rank != topology_.rank()) mail_.send(rank, Letter::kStatusQuestion, question.bytes());
    }
    // Not by mail, which ends when the job fails.
    client.unsent = job_line(topology_) + rank_line(topology_, request == '1' ? stacks_ : nullptr);
  }
  if (client.unsent.empty()) return true;
  const ssize_t sent =
      send(client.socket.get(), client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
  if (sent > 0) client.unsent.erase(0, sent);
  return sent >= 0 || would_block();
}

// Questions that have piled up share one answer, since stacks may take half a second.
void StatusServer::read_mail() {
  std::unique_lock lock(mutex_);
  const std::vector<Letter> letters = std::exchange(inbox_, {});
  lock.unlock();
  std::array<std::string, 2> answers;
  for (const Letter& letter : letters) {
    Reader in(letter.body);
    const auto id = in.number<uint64_t>();
    if (letter.topic == Letter::kStatusAnswer) {
      if (clients_.count(id)) clients_.at(id).unsent += in.rest();
      continue;
    }
    const bool wants_stacks = in.number<bool>();
    std::string& answer = answers[wants_stacks];
    if (answer.empty()) answer = rank_line(topology_, wants_stacks ? stacks_ : nullptr);
    mail_.send(letter.from, Letter::kStatusAnswer, letter.body.substr(0, sizeof id) + answer);
  }
}

}  // namespace perseus
