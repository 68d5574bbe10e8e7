// The try block that Rust cannot write.

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <new>
#include <string>
#include <typeinfo>

namespace {

using Report = void (*)(void* sink, const char* type, const char* what, bool is_bad_alloc);

constexpr int kMaxNesting = 16;

void report_current(Report report, void* sink, const char* what, bool is_bad_alloc) {
  const char* mangled = abi::__cxa_current_exception_type()->name();
  // Demangling allocates, and memory may be what ran out.
  char* readable = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  report(sink, readable ? readable : mangled, what ? what : "", is_bad_alloc);
  std::free(readable);
}

// Reports one exception, and returns the one nested in it, if any.
std::exception_ptr describe(std::exception_ptr thrown, Report report, void* sink) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    report_current(report, sink, error.what(), dynamic_cast<const std::bad_alloc*>(&error));
    if (auto* outer = dynamic_cast<const std::nested_exception*>(&error)) return outer->nested_ptr();
  } catch (const std::string& text) {
    report_current(report, sink, text.c_str(), false);
  } catch (const char* text) {
    report_current(report, sink, text, false);
  } catch (...) {
    report_current(report, sink, "", false);
  }
  return nullptr;
}

}  // namespace

// Calls `body`. If it throws, reports the exception and then each one nested in it.
extern "C" void gpu_guard_try(void (*body)(void*), void* state, Report report, void* sink) {
  try {
    body(state);
  } catch (...) {
    std::exception_ptr thrown = std::current_exception();
    // Null means a Rust panic or a cancelled thread. Swallowing either aborts the process.
    if (!thrown) throw;
    for (int depth = 0; thrown && depth < kMaxNesting; ++depth) {
      thrown = describe(thrown, report, sink);
    }
  }
}
