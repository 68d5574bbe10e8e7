#include <cstdint>
#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct Counted {
  int* destroyed;
  ~Counted() { ++*destroyed; }
};

}  // namespace

struct ArenaFull : std::bad_alloc {
  const char* what() const noexcept override { return "arena 7"; }
};

extern "C" {

void returns(int* destroyed) { Counted local{destroyed}; }

void allocates_too_much(int* destroyed) {
  Counted local{destroyed};
  std::vector<char> huge(std::size_t{1} << 60);
  *destroyed += huge[1];
}

void throws_a_bug(int* destroyed) {
  Counted local{destroyed};
  throw std::invalid_argument("shapes 3x4 and 5x6 differ");
}

void throws_nested(int* destroyed) {
  try {
    allocates_too_much(destroyed);
  } catch (...) {
    std::throw_with_nested(std::runtime_error("layer 3 failed"));
  }
}

void throws_derived(int*) { throw ArenaFull{}; }
void throws_int(int*) { throw 42; }
void throws_literal(int*) { throw "not \xff UTF-8"; }
void throws_string(int*) { throw std::string("a string"); }
}
