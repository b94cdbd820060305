#pragma once

#include <list>
#include <unordered_map>

namespace perseus {

// Some objects, the least recently added or touched first.
template <typename T>
class Recency {
 public:
  auto begin() const { return order_.begin(); }
  auto end() const { return order_.end(); }
  size_t size() const { return order_.size(); }

  // Leaves one that is there in its place.
  void add(T& item) {
    if (!places_.count(&item)) places_[&item] = order_.insert(order_.end(), &item);
  }
  // Does nothing for one that is not there, as is so for the next.
  void touch(T& item) {
    const auto found = places_.find(&item);
    if (found != places_.end()) order_.splice(order_.end(), order_, found->second);
  }
  void remove(T& item) {
    if (const auto entry = places_.extract(&item)) order_.erase(entry.mapped());
  }

 private:
  std::list<T*> order_;
  std::unordered_map<T*, typename std::list<T*>::iterator> places_;
};

}  // namespace perseus
