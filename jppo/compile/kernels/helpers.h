// Threads that take tasks off the caller, on the cores that XLA's devices leave idle.
//
// Waking a thread takes as long as a small network does. So after a job a helper watches for the
// next one for a moment, and only then sleeps. That pays only on a core that nobody else wants, so
// a helper that has to share its core leaves short jobs to the caller for a while. The caller does
// whatever no helper has started, and so never depends on one.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "kernel.h"

namespace jppo {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Size kMostHelpers = 63;
// How long a helper watches, and after how much of that it lets other threads go first.
constexpr Clock::duration kWatch = 200us, kPolite = 10us;
// In each window of the time that it wants to run, a helper must get two thirds of a core.
// Otherwise it rests, twice as long as the time before.
constexpr Clock::duration kWindow = 16ms, kShortestRest = 10ms, kLongestRest = 1s;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline Clock::duration time_on_a_core() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

struct Job {
  void (*run)(const void* function, Size task);
  const void* function;
  Size tasks;
  std::atomic<Size> next;
  std::fenv_t rounding;  // the caller's, under which XLA flushes tiny numbers to zero

  void work() {
    for (Size task; (task = next++) < tasks;) run(function, task);
  }
};

class alignas(64) Helper {
 public:
  // If it returns true, `finish` must follow.
  bool offer(Job& job, bool is_long) {
    if (!is_long && is_asleep_ && Clock::now() < rests_until_.load()) return false;
    if (!change(kFree, kReserved)) return false;
    if (!thread_ && !start()) return state_ = kFree, false;
    keep_off_this_core();
    job_ = &job, state_ = kOffered;
    if (is_asleep_) wake();
    return true;
  }

  // Takes the offer back, or else waits. Sleeping hands this core to a helper that has lost its
  // own.
  void finish() {
    if (change(kOffered, kFree)) return;
    for (const auto since = Clock::now(); state_ != kDone; relax()) {
      if (Clock::now() - since > kWatch) std::this_thread::sleep_for(20us);
    }
    state_ = kFree;
  }

 private:
  enum State { kFree, kReserved, kOffered, kWorking, kDone };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  bool start() try {
    return thread_ = new std::thread([this] { serve(); });
  } catch (const std::system_error&) {  // the process may have no more threads
    return false;
  }

  // XLA moves a program between its threads. Linux would leave two busy threads on one core for
  // some milliseconds, while another core is idle.
  void keep_off_this_core() {
#if defined(__linux__)
    const int core = sched_getcpu();
    cpu_set_t cores;
    if (core == callers_core_ || core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    callers_core_ = core;
    CPU_CLR(core, &cores);
    pthread_setaffinity_np(thread_->native_handle(), sizeof cores, &cores);
#endif
  }

  void wake() {
    {
      const std::lock_guard lock(mutex_);
      if (is_asleep_) is_asleep_ = false, awake_since_ = Clock::now();
    }
    woken_.notify_one();
  }

  [[noreturn]] void serve() {
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "jppo_helper");
#endif
    sleep();
    for (auto last_job = Clock::now();; relax()) {
      const bool has_job = state_ == kOffered && change(kOffered, kWorking);
      if (has_job) {
        std::fesetenv(&job_->rounding);
        job_->work();
        state_ = kDone;
      }
      const auto now = Clock::now();
      if (has_job) last_job = now;
      if (now - last_job > kPolite) std::this_thread::yield();
      if (wanted_ + (now - awake_since_) > kWindow) judge_window(now);
      if (now - last_job > kWatch || now < rests_until_.load()) {
        wanted_ += now - awake_since_;
        sleep();
        last_job = Clock::now();
      }
    }
  }

  void judge_window(Clock::time_point now) {
    const auto on_core = time_on_a_core();
    const bool is_crowded = 3 * (on_core - on_core_) < 2 * (wanted_ + (now - awake_since_));
    if (is_crowded) rests_until_ = now + rest_;
    rest_ = std::clamp(is_crowded ? 2 * rest_ : rest_ / 2, kShortestRest, kLongestRest);
    on_core_ = on_core, wanted_ = {}, awake_since_ = now;
  }

  // Either `offer` sees that it is asleep, or this sees the offer.
  void sleep() {
    std::unique_lock lock(mutex_);
    is_asleep_ = true;
    if (state_ == kOffered) is_asleep_ = false, awake_since_ = Clock::now();
    woken_.wait(lock, [this] { return !is_asleep_; });
  }

  std::atomic<State> state_ = kFree;
  std::atomic<bool> is_asleep_ = true;
  std::atomic<Clock::time_point> rests_until_ = Clock::time_point();
  Job* job_ = nullptr;
  std::thread* thread_ = nullptr;
  int callers_core_ = -1;
  std::mutex mutex_;
  std::condition_variable woken_;
  Clock::time_point awake_since_;
  Clock::duration wanted_{}, on_core_{}, rest_ = kShortestRest;
};

// `function(task)` for each task, on up to `threads` threads, of which the caller is one.
template <class Function>
void share(Size tasks, Size threads, bool is_long, const Function& function) {
  const Size wanted = std::min(tasks, threads) - 1;
  if (wanted < 1) {
    for (Size task = 0; task < tasks; task++) function(task);
    return;
  }
  static Helper* const helpers = new Helper[kMostHelpers];  // they outlive the process's exit
  static std::atomic<Size> promised = 0;  // to all callers, such as several devices
  const auto run = [](const void* f, Size task) { (*static_cast<const Function*>(f))(task); };
  Job job = {run, &function, tasks, 1};
  std::fegetenv(&job.rounding);
  Helper* taken[kMostHelpers];
  Size count = 0;
  const Size known = std::min(promised += wanted, kMostHelpers);
  for (Size i = 0; i < known && count < wanted; i++) {
    if (helpers[i].offer(job, is_long)) taken[count++] = &helpers[i];
  }
  function(0);  // always here, so that its rows are in this core's cache for the next call
  job.work();
  while (count) taken[--count]->finish();
  promised -= wanted;
}

}  // namespace
}  // namespace jppo
