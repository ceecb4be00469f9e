#include "network.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <utility>

#include "checks.h"

namespace anyshard {
namespace {

// An FNV-1a hash of a call. It starts each message, so that calls that do not match cannot pass for each other.
uint64_t digest_of(std::string_view label, std::span<const int64_t> counts) {
  uint64_t digest = 0xcbf29ce484222325;
  const auto add = [&](uint64_t value) { digest = (digest ^ value) * 0x100000001b3; };
  for (const unsigned char character : label) add(character);
  for (const int64_t count : counts) add(count);
  return digest;
}

// A message on its way in or out.
struct Transfer {
  const Host* host;
  bool is_incoming;
  uint64_t digest;
  std::span<char> data;
  size_t done = 0;

  bool has_digest() const { return done >= sizeof digest; }
  bool is_complete() const { return done == sizeof digest + data.size(); }

  // Moves what it can without waiting, and returns whether that was anything.
  bool advance() {
    const size_t of_digest = std::min(done, sizeof digest), of_data = done - of_digest;
    iovec rest[] = {{reinterpret_cast<char*>(&digest) + of_digest, sizeof digest - of_digest},
                    {data.data() + of_data, data.size() - of_data}};
    msghdr message{};
    message.msg_iov = rest;
    message.msg_iovlen = std::size(rest);
    const ssize_t moved = is_incoming ? recvmsg(host->socket, &message, MSG_DONTWAIT)
                                      : sendmsg(host->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (moved < 0) throw std::runtime_error("lost the connection to " + host->name + ": " + std::strerror(errno));
    if (moved == 0) throw std::runtime_error(host->name + " ended or gave up while this rank waited for it");
    done += moved;
    return true;
  }
};

// Returns false if the nap ended with none of them ready.
bool sleep_until_ready(const std::vector<Transfer>& transfers, int milliseconds) {
  std::vector<pollfd> sockets;
  for (const Transfer& each : transfers) {
    sockets.push_back({each.host->socket, static_cast<short>(each.is_incoming ? POLLIN : POLLOUT), 0});
  }
  return poll(sockets.data(), sockets.size(), milliseconds) > 0;
}

}  // namespace

Network::Network(int rank, std::vector<Host> hosts, Channel* local, Waiting waiting)
    : hosts_(std::move(hosts)), local_(local), waiting_(std::move(waiting)), rank_(rank) {
  for (int index = 0; index < std::ssize(hosts_); ++index) {
    require(1 <= hosts_[index].ranks && hosts_[index].ranks <= Channel::kMaxRanks, "a host cannot have so many ranks");
    if (rank >= size_) {
      own_host_ = index;
      local_rank_ = rank - size_;
    }
    size_ += hosts_[index].ranks;
  }
  require(0 <= rank && rank < size_, "the rank is not one of the network's");
  require(hosts_[own_host_].ranks == 1 || local_, "ranks that share a host need a channel");
  for (Host& host : hosts_) host.socket = host.socket < 0 ? -1 : fcntl(host.socket, F_DUPFD_CLOEXEC, 0);
  for (int index = 0; local_rank_ == 0 && index < std::ssize(hosts_); ++index) {
    if (index == own_host_ || hosts_[index].socket >= 0) continue;
    close_sockets();
    throw std::invalid_argument("a host's first rank needs a socket for each other host");
  }
}

Network::~Network() { close_sockets(); }

void Network::close_sockets() {
  for (Host& host : hosts_) {
    if (host.socket >= 0) close(std::exchange(host.socket, -1));
  }
}

void Network::all_gather(const char* label, std::span<const char> own, std::span<const int64_t> counts,
                         std::span<char> all) {
  require(std::ssize(counts) == size_ && counts[rank_] == std::ssize(own), "a gather needs a count for each rank");
  std::vector<std::span<char>> parts;  // of each host
  std::span<char> rest = all;
  const int64_t* count = counts.data();
  for (const Host& host : hosts_) {
    char* start = rest.data();
    for (int i = 0; i < host.ranks; ++i, ++count) {
      require(0 <= *count && *count <= std::ssize(rest), "a count reaches past its buffer");
      rest = rest.subspan(*count);
    }
    parts.emplace_back(start, rest.data());
  }
  if (has_failed_) throw std::runtime_error("an earlier collective failed, so the ranks are out of step");
  try {
    collect(label, own, counts.subspan(rank_ - local_rank_, hosts_[own_host_].ranks), parts[own_host_]);
    if (local_rank_ == 0) exchange(digest_of(label, counts), parts);
    hand_on(label, all);
  } catch (...) {
    has_failed_ = true;
    close_sockets();  // which the other hosts notice at once
    throw;
  }
}

void Network::collect(const char* label, std::span<const char> own, std::span<const int64_t> counts,
                      std::span<char> part) {
  if (counts.size() == 1) {
    std::ranges::copy(own, part.data());
    return;
  }
  std::vector<Route> routes;
  for (const int64_t count : counts) routes.push_back({0, 0, local_rank_ == 0 ? count : 0});
  routes.front().sent = own.size();
  local_->all_to_all(label, own, part, routes);
}

void Network::hand_on(const char* label, std::span<char> all) {
  if (hosts_[own_host_].ranks == 1) return;
  const int64_t bytes = all.size();
  std::vector<Route> routes(hosts_[own_host_].ranks, {0, local_rank_ == 0 ? bytes : 0, 0});
  routes.front() = {0, 0, local_rank_ == 0 ? 0 : bytes};
  local_->all_to_all(label, all, all, routes);
}

void Network::exchange(uint64_t call, const std::vector<std::span<char>>& parts) {
  std::vector<Transfer> transfers;
  const int hosts = hosts_.size();
  // Each host starts with another peer, so that they do not all send to the same one at once.
  for (const bool is_incoming : {false, true}) {
    for (int offset = 1; offset < hosts; ++offset) {
      const int peer = (own_host_ + offset) % hosts;
      transfers.push_back({&hosts_[peer], is_incoming, call, parts[is_incoming ? peer : own_host_]});
    }
  }
  for (double last_progress = now(); !transfers.empty();) {
    bool has_advanced = false;
    for (Transfer& each : transfers) {
      has_advanced |= each.advance();
      if (each.has_digest() && each.digest != call) {
        throw std::runtime_error("the ranks' collectives do not match: " + each.host->name + " makes another call");
      }
    }
    std::erase_if(transfers, std::mem_fn(&Transfer::is_complete));
    if (has_advanced) {
      last_progress = now();
    } else if (!waiting_.keeps_spinning(last_progress) &&
               !sleep_until_ready(transfers, Waiting::nap_milliseconds(last_progress))) {
      waiting_.poll();
      waiting_.require_time_left(last_progress, transfers.front().host->name);
    }
  }
}

}  // namespace anyshard
