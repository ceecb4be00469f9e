// An all-gather among ranks on several hosts, with little more delay than the network's own.
//
// The first rank of each host collects its host's parts through shared memory, sends them to the first rank of every
// other host over TCP, and hands on what it receives. All of that runs on the calling thread.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "channel.h"
#include "waiting.h"

namespace anyshard {

// Consecutive ranks that share memory.
struct Host {
  std::string name;  // for errors
  int ranks;
  int socket;  // -1 for this rank's own host, and unless this rank is the first of that
};

class Network {
 public:
  // Uses copies of the sockets. `local` joins this host's ranks, and is null if there is one.
  Network(int rank, std::vector<Host> hosts, Channel* local, Waiting waiting);
  ~Network();
  Network(const Network&) = delete;

  // Stores what all ranks give, end to end. `counts` are in bytes. After an error, every later call throws.
  void all_gather(const char* label, std::span<const char> own, std::span<const int64_t> counts, std::span<char> all);

 private:
  void collect(const char* label, std::span<const char> own, std::span<const int64_t> counts, std::span<char> part);
  void exchange(uint64_t call, const std::vector<std::span<char>>& parts);
  void hand_on(const char* label, std::span<char> all);
  void close_sockets();

  std::vector<Host> hosts_;
  Channel* local_;
  Waiting waiting_;
  int rank_, size_ = 0, own_host_ = 0, local_rank_ = 0;
  bool has_failed_ = false;
};

}  // namespace anyshard
