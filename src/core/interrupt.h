// Lets the program that hosts rabbet stop a long CPU operator, as Python does on Ctrl-C.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>

namespace rabbet::detail {

/// `check` throws to stop the operator. It is called on the thread that called the operator.
void set_interrupt_check(void (*check)());

/// One for each call of an operator, made on the caller's thread. Only operators that leave their
/// inputs alone may stop half way.
class Interruption {
 public:
  Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  /// Whether to give up. For any thread, inside parallel_for too; it costs about as much as reading
  /// the clock.
  [[nodiscard]] bool requested() noexcept;

  /// Throws what the check threw, if it did. For the caller's thread, outside parallel_for.
  void throw_if_requested();

 private:
  std::thread::id caller_;
  int64_t next_check_ns_;
  std::atomic<bool> requested_{false};
  std::exception_ptr cause_;
};

}  // namespace rabbet::detail
