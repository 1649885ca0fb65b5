// Switches between stacks. Lanes do so at every shuffle, so on x86-64 it is inline: a call that never returns
// would leave the processor mispredicting the returns after it.
#pragma once

#include <cstddef>
#include <span>

#ifndef __x86_64__
#include <boost/context/detail/fcontext.hpp>
#endif

namespace tenon::model {

/// A place to continue from. The floating-point modes are not part of it.
class Fiber {
 public:
  /// Makes it begin in kEntry, which must not return. Both ends of the stack are multiples of 16.
  template <void (*kEntry)()>
  void start(std::span<std::byte> stack);
  /// Continues `other`, and returns when this one is switched to.
  void switch_to(Fiber& other);

 private:
  void* top_ = nullptr;
};

#ifdef __x86_64__

template <void (*kEntry)()>
void Fiber::start(std::span<std::byte> stack) {
  void** const words = reinterpret_cast<void**>(stack.data() + stack.size()) - 2;
  words[0] = reinterpret_cast<void*>(kEntry);
  words[1] = nullptr;  // Its return address, which ends a backtrace
  top_ = static_cast<void*>(words);
}

inline void Fiber::switch_to(Fiber& other) {
  void** from = &top_;
  void* to = other.top_;
  asm volatile(R"(
    lea -128(%%rsp), %%rsp  # Past the red zone
    push %%rbp
    lea 1f(%%rip), %%rax
    push %%rax
    mov %%rsp, (%0)
    mov %1, %%rsp
    pop %%rax
    jmp *%%rax
 1: pop %%rbp
    lea 128(%%rsp), %%rsp)"
               : "+D"(from), "+S"(to)
               :
               : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
                 "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                 "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

#else

// Whoever is switched to records where the other stopped.

template <void (*kEntry)()>
void Fiber::start(std::span<std::byte> stack) {
  namespace context = boost::context::detail;
  top_ = context::make_fcontext(stack.data() + stack.size(), stack.size(), [](context::transfer_t from) {
    static_cast<Fiber*>(from.data)->top_ = from.fctx;
    kEntry();
  });
}

inline void Fiber::switch_to(Fiber& other) {
  const auto from = boost::context::detail::jump_fcontext(other.top_, this);
  static_cast<Fiber*>(from.data)->top_ = from.fctx;
}

#endif

}  // namespace tenon::model
