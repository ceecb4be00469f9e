// Collectives among the processes that map one shared file.
//
// Work goes in steps. In each, a rank fills one of its two buffers, raises its counter, waits for the
// others' counters, and reads their buffers. No rank gets two steps ahead, so two buffers are enough.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace anyshard {

enum class Summed { kFloat, kDouble, kBfloat16, kInt32, kInt64 };

class Channel {
 public:
  static constexpr int kMostRanks = 128;
  static int64_t file_bytes(int size);

  // Takes over `fd`, a zeroed file of file_bytes(size). `poll` runs now and then during a wait, and may throw.
  Channel(int fd, int rank, int size, bool spins, double timeout_seconds, std::function<void()> poll);
  ~Channel();
  Channel(const Channel&) = delete;

  // A label describes a call. Ranks whose labels or sizes do not match all throw, and can then go on.

  // Sums in rank order, so every rank gets the same bits.
  void all_reduce(const char* label, Summed type, char* data, int64_t count);

  // Sends bytes [starts[r], starts[r] + sent[r]) of `data` to each rank r, and stores the received[r] bytes
  // from each end to end in `result`.
  void exchange(const char* label, const char* data, const std::vector<int64_t>& starts,
                const std::vector<int64_t>& sent, char* result, const std::vector<int64_t>& received);

 private:
  struct Header;
  struct Seat;

  Header& announce(const char* label, int64_t bytes);
  void step();
  void wait_for(int peer);
  void check_headers(bool has_routes) const;
  char* outgoing() const;
  const char* incoming(int peer) const;
  const Header& header(int peer) const;

  int fd_, rank_, size_;
  bool spins_;
  double timeout_seconds_;
  std::function<void()> poll_;
  Seat* seats_;
  uint32_t steps_ = 0;
};

}  // namespace anyshard
