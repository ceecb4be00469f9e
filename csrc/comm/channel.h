// Collectives among the processes that map one shared file.
//
// Work goes in steps. In each, a rank fills one of its two buffers, raises its counter, waits for the
// others' counters, and reads their buffers. No rank gets two steps ahead, so two buffers are enough.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "waiting.h"

namespace anyshard {

enum class SumType { kFloat, kDouble, kBfloat16, kInt32, kInt64 };

// What one rank exchanges with one peer, in bytes.
struct Route {
  int64_t start;  // of what it sends, within its data
  int64_t sent;
  int64_t received;
};

class Channel {
 public:
  static constexpr int kMaxRanks = 128;
  static int64_t file_bytes(int size);
  // Returns a descriptor of an empty file in memory that has no path, or -1.
  static int create_file(const char* name);

  // Takes over `fd`, a zeroed file of file_bytes(size). Errors count the ranks from `first_rank`.
  Channel(int fd, int rank, int size, int first_rank, Waiting waiting);
  ~Channel();
  Channel(const Channel&) = delete;

  // A label describes a call. Ranks whose labels or sizes do not match all throw, and can then go on.

  // Sums in rank order, so every rank gets the same bits.
  void all_reduce(const char* label, SumType type, std::span<char> data);

  // Takes one route for each rank. What the ranks send is stored end to end in `result`.
  void all_to_all(const char* label, std::span<const char> data, std::span<char> result, std::span<const Route> routes);

  // The same, with no copy of what arrives: `take` gets a peer's bytes a piece at a time, with the piece's offset.
  using Take = std::function<void(int peer, int64_t offset, std::span<const char> piece)>;
  void all_to_all(const char* label, std::span<const char> data, std::span<const Route> routes, const Take& take);

  // Whether another rank's process has ended, or has closed the channel.
  bool has_ended(int peer) const;

 private:
  struct Header;
  struct Mailbox;

  Header& announce(const char* label, int64_t bytes);
  void step();
  void wait_for(int peer);
  void check_headers(bool has_routes) const;
  std::string name_of(int rank) const;
  char* outgoing() const;
  const char* incoming(int peer) const;
  const Header& header(int peer) const;

  int fd_, rank_, size_, first_rank_;
  Waiting waiting_;
  Mailbox* mailboxes_;
  uint32_t steps_ = 0;
};

}  // namespace anyshard
