#include "rabbet/detail/parallel.h"

#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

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

void run_on_team(int threads, detail::FunctionRef<void()> work) {
#pragma omp parallel num_threads(threads)
  work();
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
        run_on_team(threads_, *work_);
        sem_post(&done_);
      }
    }).detach();
  }

  /// The caller works too, since it alone can notice an interruption.
  void run(int threads, detail::FunctionRef<void()> work) {
    if (work_ != nullptr) return work();  // The call is nested in another, which has the team.
    threads_ = threads - 1;
    work_ = &work;
    sem_post(&given_);
    work();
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
  const detail::FunctionRef<void()>* work_ = nullptr;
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

  // Each thread claims a few ranges, one at a time, so a core that is busy with something else
  // takes fewer. The team keeps its full size even when there are fewer ranges than threads:
  // libgomp ends the spare threads of a smaller team, and starting them again costs more than
  // waking them.
  constexpr int64_t kRangesPerThread = 8;
  const int64_t length = round_up(ceil_div(count, threads * kRangesPerThread), grain);
  std::atomic<int64_t> unclaimed{0};
  const auto claim_ranges = [&] {
    for (int64_t begin = 0; (begin = unclaimed.fetch_add(length)) < count;) {
      body(begin, smaller(begin + length, count));
    }
  };

  static const bool kBeganAsAFork = began_as_a_fork();
  if (!kBeganAsAFork || gettid() != getpid()) return run_on_team(threads, claim_ranges);
  static StandInLeader leader;
  leader.run(threads, claim_ranges);
}

}  // namespace rabbet
