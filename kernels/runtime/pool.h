// Persistent threads that spin briefly and then sleep.
#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace loadstone {

class Pool {
 public:
  // The thread that calls `run` counts as one of `threads`.
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls body(item, thread) for each item in [0, count), in runs of at least `grain` items.
  // Only one thread at a time may call this, and the body must not throw.
  template <class Body>
  void run(int count, int grain, const Body& body) {
    const Job job = [](const void* context, int begin, int end, int thread) {
      for (int item = begin; item < end; item++) (*static_cast<const Body*>(context))(item, thread);
    };
    if (count <= grain || threads_ == 1) job(&body, 0, count, 0);
    else share(job, &body, count, grain);
  }

 private:
  using Job = void (*)(const void* context, int begin, int end, int thread);

  void share(Job job, const void* context, int count, int grain);
  void work_while_any(int thread);
  void serve(int thread);
  void stop();

  // A job is over when its items are, not when every thread has looked at it: a thread that the
  // system has put aside holds nobody up. The job's fields may be read only after claiming items.
  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<int> grain_{1};
  Job job_ = nullptr;
  const void* context_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unfinished_{0};

  alignas(64) const int threads_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};

  // A forked child has none of the workers, so it must neither wait for them nor destroy what they wait on.
  struct Crew {
    const pid_t process = getpid();
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> workers;
  };
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();
};

}  // namespace loadstone
