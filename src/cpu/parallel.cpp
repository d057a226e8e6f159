#include "rabbet/detail/parallel.h"

#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <sstream>
#include <thread>

#include "rabbet/detail/arithmetic.h"
#include "rabbet/runtime.h"

namespace rabbet {
namespace {

constexpr int kMaxThreads = 1024;

std::atomic<int> chosen_threads{0};

// OpenMP keeps a pool of threads for each thread that uses it, whether for rabbet or for PyTorch.
// After a fork the pool is still on record but its threads are gone, and using it would wait for
// them forever. So a child that is forked once rabbet is loaded stays out of OpenMP.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

/// Whether this process came from a fork and has not started a new program since.
bool began_as_a_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // Linux calls it PF_FORKNOEXEC.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  // The flags are the seventh field after the program's name, which is in parentheses.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 6; ++i) fields >> skipped;
  unsigned flags = 0;
  return fields >> flags && (flags & kForkedWithoutExec) != 0;
}

/// What each member of a team runs. It is given the member's number, and the caller's is 0.
using TeamWork = detail::FunctionRef<void(int)>;

void run_on_team(int threads, TeamWork work, int first_member = 0) {
#pragma omp parallel num_threads(threads)
  work(first_member + omp_get_thread_num());
}

/// Leads teams for the first thread of a process that loaded rabbet only after it was forked. There
/// is no way to ask whether that thread inherited a dead pool, but a new thread gets a new pool.
/// Servers' workers often start so, and would lose much by running on one thread.
class StandInLeader {
 public:
  StandInLeader() {
    sem_init(&given_, 0, 0);
    sem_init(&done_, 0, 0);
    std::thread([this] {
      for (;;) {
        wait_for(given_);
        run_on_team(threads_, *work_, 1);
        sem_post(&done_);
      }
    }).detach();
  }

  /// The caller works too, since it alone can notice an interruption.
  void run(int threads, TeamWork work) {
    if (work_ != nullptr) return work(0);  // The call is nested in another, which has the team.
    threads_ = threads - 1;
    work_ = &work;
    sem_post(&given_);
    work(0);
    wait_for(done_);
    work_ = nullptr;
  }

 private:
  static void wait_for(sem_t& semaphore) {
    while (sem_wait(&semaphore) != 0) {
      // A signal ended the wait.
    }
  }

  sem_t given_{};
  sem_t done_{};
  int threads_ = 0;
  const TeamWork* work_ = nullptr;
};

/// Deals out the numbers below a count. Each member of a team starts on a share of its own, and
/// then helps with the others'. So a core that is busy with something else takes fewer, while in a
/// run of like calls each core meets the data that its cache still holds, and seldom waits for a
/// counter.
class Shares {
 public:
  Shares(int64_t count, int members)
      : count_(count), size_(static_cast<int>(detail::smaller(count, std::min(members, kMost)))) {
    for (int i = 0; i < size_; ++i) shares_[i] = {count * i / size_, count * (i + 1) / size_};
  }

  /// Member 0 alone would take them all, since OpenMP may start fewer threads than it is asked for.
  void take(int member, const auto& use) {
    if (member >= count_) return;
    for (int i = 0; i < size_; ++i) {
      Share& share = shares_[(member + i) % size_];
      const std::atomic_ref next(share.next);
      while (next.load(std::memory_order_relaxed) < share.end) {
        const int64_t taken = next.fetch_add(1, std::memory_order_relaxed);
        if (taken < share.end) use(taken);
      }
    }
  }

 private:
  static constexpr int kMost = 64;

  /// Processors fetch cache lines in pairs.
  struct alignas(128) Share {
    int64_t next;
    int64_t end;
  };

  Share shares_[kMost];
  int64_t count_;
  int size_;
};

}  // namespace

int num_threads() {
  if (forked) return 1;
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : omp_get_max_threads();
}

void set_num_threads(int64_t n) {
  if (n < 1 || n > kMaxThreads) {
    throw ValueError("rabbet.set_num_threads", "n is ", n, "; expected 1 to ", kMaxThreads, ".");
  }
  chosen_threads = static_cast<int>(n);
}

void detail::parallel_for(int64_t count, int64_t grain, FunctionRef<void(int64_t, int64_t)> body) {
  if (count <= 0) return;
  const int threads = count > grain ? num_threads() : 1;
  if (threads == 1) return body(0, count);

  // The team keeps its full size even when there are fewer ranges than threads: libgomp ends the
  // spare threads of a smaller team, and starting them again costs more than waking them.
  constexpr int64_t kRangesPerThread = 8;
  const int64_t length = round_up(ceil_div(count, threads * kRangesPerThread), grain);
  Shares ranges(ceil_div(count, length), threads);
  const auto claim_ranges = [&](int member) {
    ranges.take(member,
                [&](int64_t range) { body(range * length, smaller((range + 1) * length, count)); });
  };

  static const bool kBeganAsAFork = began_as_a_fork();
  if (!kBeganAsAFork || gettid() != getpid()) return run_on_team(threads, claim_ranges);
  static StandInLeader leader;
  leader.run(threads, claim_ranges);
}

}  // namespace rabbet
