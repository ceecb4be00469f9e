#include "channel.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>

#include "bfloat16.h"
#include "checks.h"
#include "relax.h"

namespace anyshard {
namespace {

constexpr int64_t kBufferBytes = 256 << 10;
// Up to this size every rank sums everything. Above it each sums a slice, which takes a second step.
constexpr int64_t kSmallBytes = 16 << 10;

// A rank holds a lock on one byte of the file. It is not inherited by a fork, and ends with the process.
struct flock liveness_lock(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

struct Bfloat16 {
  uint16_t bits;
  explicit Bfloat16(float value) : bits(to_bfloat16(value)) {}
  operator float() const { return from_bfloat16(bits); }
};

// `result` may be one of the addends.
template <class Value, class Total>
void add_up(char* result, const char* const* addends, int size, int64_t bytes) {
  constexpr int64_t kStretch = 512;
  const int64_t count = bytes / sizeof(Value);
  for (int64_t first = 0; first < count; first += kStretch) {
    const int64_t n = std::min(kStretch, count - first);
    const auto values = [&](int rank) { return reinterpret_cast<const Value*>(addends[rank]) + first; };
    Total totals[kStretch];
    const Value* first_addend = values(0);
    for (int64_t i = 0; i < n; ++i) totals[i] = first_addend[i];
    for (int rank = 1; rank < size; ++rank) {
      const Value* next = values(rank);
      for (int64_t i = 0; i < n; ++i) totals[i] += next[i];
    }
    for (int64_t i = 0; i < n; ++i) reinterpret_cast<Value*>(result)[first + i] = Value(totals[i]);
  }
}

struct Adder {
  int64_t width;
  void (*add)(char*, const char* const*, int, int64_t);
};

// In the order of SumType. Integers are unsigned here so that they may wrap.
constexpr Adder kAdders[] = {{4, add_up<float, float>},
                             {8, add_up<double, double>},
                             {2, add_up<Bfloat16, float>},
                             {4, add_up<uint32_t, uint32_t>},
                             {8, add_up<uint64_t, uint64_t>}};

}  // namespace

struct alignas(64) Channel::Header {
  char label[56];
  int64_t bytes;
  Route routes[kMaxRanks];
};

// One rank's part of the file. Only that rank fills its headers and buffers.
struct Channel::Mailbox {
  alignas(128) std::atomic<uint32_t> steps;
  alignas(128) std::atomic<uint32_t> sleepers;
  std::atomic<bool> gave_up;
  Header headers[2];
  alignas(4096) char buffers[2][kBufferBytes];
};

int64_t Channel::file_bytes(int size) {
  require(1 <= size && size <= kMaxRanks, "a channel cannot have that many ranks");
  return size * sizeof(Mailbox);
}

// Through syscall, as the old C libraries that conda builds against lack memfd_create, and so does its Python.
int Channel::create_file(const char* name) { return syscall(SYS_memfd_create, name, MFD_CLOEXEC); }

Channel::Channel(int fd, int rank, int size, int first_rank, Waiting waiting)
    : fd_(fd), rank_(rank), size_(size), first_rank_(first_rank), waiting_(std::move(waiting)) {
  require(0 <= rank && rank < size, "the rank is not one of the channel's");
  struct stat file;
  require(fstat(fd, &file) == 0 && file.st_size >= file_bytes(size), "the channel needs an open file of its size");
  struct flock lock = liveness_lock(rank);
  void* memory = MAP_FAILED;
  if (fcntl(fd, F_SETLK, &lock) == 0)
    memory = mmap(nullptr, file_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) {
    const int error = errno;
    close(fd);
    throw std::system_error(error, std::generic_category(), "cannot map shared memory");
  }
  mailboxes_ = static_cast<Mailbox*>(memory);
}

Channel::~Channel() {
  munmap(mailboxes_, file_bytes(size_));
  close(fd_);
}

std::string Channel::name_of(int rank) const { return "rank " + std::to_string(int64_t{first_rank_} + rank); }
char* Channel::outgoing() const { return mailboxes_[rank_].buffers[(steps_ + 1) & 1]; }
const char* Channel::incoming(int peer) const { return mailboxes_[peer].buffers[steps_ & 1]; }
const Channel::Header& Channel::header(int peer) const { return mailboxes_[peer].headers[steps_ & 1]; }

Channel::Header& Channel::announce(const char* label, int64_t bytes) {
  if (mailboxes_[rank_].gave_up) throw std::runtime_error("an earlier collective failed, so the ranks are out of step");
  Header& mine = mailboxes_[rank_].headers[(steps_ + 1) & 1];
  std::strncpy(mine.label, label, sizeof mine.label - 1);
  mine.bytes = bytes;
  return mine;
}

void Channel::step() {
  Mailbox& mine = mailboxes_[rank_];
  mine.steps = ++steps_;
  if (mine.sleepers) syscall(SYS_futex, &mine.steps, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  try {
    for (int peer = 0; peer < size_; ++peer) wait_for(peer);
  } catch (...) {
    mine.gave_up = true;
    throw;
  }
}

void Channel::wait_for(int peer) {
  Mailbox& mailbox = mailboxes_[peer];
  const auto is_behind = [&](const Mailbox& other) {
    return other.steps.load(std::memory_order_acquire) == steps_ - 1;
  };
  if (!is_behind(mailbox)) return;
  const double start = now();
  while (is_behind(mailbox) && waiting_.keeps_spinning(start)) relax();
  while (is_behind(mailbox)) {
    const timespec nap{0, Waiting::nap_milliseconds(start) * 1'000'000};
    ++mailbox.sleepers;
    const bool was_woken = syscall(SYS_futex, &mailbox.steps, FUTEX_WAIT, steps_ - 1, &nap, nullptr, 0) == 0;
    --mailbox.sleepers;
    if (was_woken || !is_behind(mailbox)) continue;
    waiting_.poll();
    // Any rank that this step lacks may be the cause. One that gave up only follows from another's fault.
    int quitter = -1;
    for (int other = 0; other < size_; ++other) {
      const bool is_gone = has_ended(other);  // first, as a rank may take this step and then end
      if (!is_behind(mailboxes_[other])) continue;
      if (mailboxes_[other].gave_up) {
        quitter = other;
      } else if (is_gone) {
        throw std::runtime_error(name_of(other) + " ended while this rank waited for it");
      }
    }
    if (quitter >= 0) throw std::runtime_error(name_of(quitter) + " gave up on a collective");
    waiting_.require_time_left(start, name_of(peer));
  }
}

bool Channel::has_ended(int peer) const {
  struct flock lock = liveness_lock(peer);
  return peer != rank_ && fcntl(fd_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// Every rank reads every header, so all come to the same verdict.
void Channel::check_headers(bool has_routes) const {
  const auto call_of = [&](int rank) {
    return name_of(rank) + " calls " + header(rank).label + " with " + std::to_string(header(rank).bytes) + " bytes";
  };
  const auto require = [&](bool matches, int a, int b) {
    if (!matches) throw std::runtime_error("the ranks' collectives do not match: " + call_of(a) + ", " + call_of(b));
  };
  for (int a = 1; a < size_; ++a) {
    const bool same_label = std::strcmp(header(a).label, header(0).label) == 0;
    require(same_label && (has_routes || header(a).bytes == header(0).bytes), 0, a);
  }
  for (int a = 0; has_routes && a < size_; ++a) {
    for (int b = 0; b < size_; ++b) require(header(a).routes[b].sent == header(b).routes[a].received, a, b);
  }
}

void Channel::all_reduce(const char* label, SumType type, std::span<char> data) {
  const Adder& adder = kAdders[static_cast<int>(type)];
  const int64_t width = adder.width, total = data.size();
  require(total % width == 0, "the data is not a whole number of elements");
  announce(label, total);
  for (int64_t done = 0; done == 0 || done < total; done += kBufferBytes) {
    char* chunk = data.data() + done;
    const int64_t bytes = std::min(kBufferBytes, total - done);
    const bool is_sliced = bytes > kSmallBytes;
    const auto edge = [&](int rank) { return bytes / width * rank / size_ * width; };
    const int64_t begin = is_sliced ? edge(rank_) : 0, end = is_sliced ? edge(rank_ + 1) : bytes;

    std::copy_n(chunk, is_sliced ? begin : bytes, outgoing());
    std::copy_n(chunk + end, bytes - end, outgoing() + end);
    step();
    if (done == 0) check_headers(false);
    const char* addends[kMaxRanks];
    for (int peer = 0; peer < size_; ++peer) addends[peer] = (peer == rank_ ? chunk : incoming(peer)) + begin;
    adder.add(chunk + begin, addends, size_, end - begin);
    if (!is_sliced) continue;

    std::copy_n(chunk + begin, end - begin, outgoing());
    step();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) std::copy_n(incoming(peer), edge(peer + 1) - edge(peer), chunk + edge(peer));
    }
  }
}

void Channel::all_to_all(const char* label, std::span<const char> data, std::span<char> result,
                         std::span<const Route> routes) {
  require(std::ssize(routes) == size_, "all_to_all needs one route for each rank");
  int64_t starts[kMaxRanks], end = 0;
  for (int peer = 0; peer < size_; ++peer) {
    require(is_size(routes[peer].received), "a route has an impossible size");
    starts[peer] = end;
    end += routes[peer].received;
    require(end <= std::ssize(result), "a route reaches past its buffer");
  }
  all_to_all(label, data, routes, [&](int peer, int64_t offset, std::span<const char> piece) {
    std::ranges::copy(piece, result.data() + starts[peer] + offset);
  });
}

void Channel::all_to_all(const char* label, std::span<const char> data, std::span<const Route> routes,
                         const Take& take) {
  require(std::ssize(routes) == size_, "all_to_all needs one route for each rank");
  int64_t total = 0;
  for (const Route& route : routes) {
    require(is_size(route.start) && is_size(route.sent) && is_size(route.received), "a route has an impossible size");
    total = std::max(total, route.start + route.sent);
    require(total <= std::ssize(data), "a route reaches past its buffer");
  }
  std::copy(routes.begin(), routes.end(), announce(label, total).routes);

  int64_t longest = 1, sources[kMaxRanks];
  for (int64_t done = 0; done < longest; done += kBufferBytes) {
    if (done < total) std::copy_n(data.data() + done, std::min(kBufferBytes, total - done), outgoing());
    step();
    if (done == 0) {
      check_headers(true);
      for (int peer = 0; peer < size_; ++peer) {
        longest = std::max(longest, header(peer).bytes);
        sources[peer] = header(peer).routes[rank_].start;
      }
    }
    for (int peer = 0; peer < size_; ++peer) {
      const int64_t begin = std::max(sources[peer], done);
      const int64_t end = std::min(sources[peer] + routes[peer].received, done + kBufferBytes);
      if (begin < end) take(peer, begin - sources[peer], std::span(incoming(peer) + (begin - done), end - begin));
    }
  }
}

}  // namespace anyshard
