#include "engine/mismatch.h"

#include <algorithm>
#include <map>

#include "support/serial.h"

namespace perseus {
namespace {

constexpr size_t kMostLines = 16;

std::string first_difference(const std::vector<Description>& descriptions) {
  constexpr const char* kSubjects[Description::kFieldCount] = {"",
                                                               "the operation for ",
                                                               "the type of ",
                                                               "the shape of ",
                                                               "the device of ",
                                                               "the root of ",
                                                               "the scale factors of ",
                                                               "the compression of "};
  for (size_t field = 0; field < Description::kFieldCount; ++field) {
    for (const Description& each : descriptions) {
      if (each.fields[field] != descriptions[0].fields[field]) return kSubjects[field];
    }
  }
  return "";
}

bool are_alike(const std::vector<Description>& descriptions) {
  return std::all_of(descriptions.begin(), descriptions.end(), [&](const Description& each) {
    return each.fields == descriptions[0].fields;
  });
}

std::vector<Description> gather_descriptions(Lane& lane, const Request& request) {
  Writer own;
  for (const std::string& field : Description(request).fields) own.text(field);
  std::vector<Description> descriptions;
  for (const std::string& message : lane.gather(own.bytes())) {
    Reader reader(message);
    for (std::string& field : descriptions.emplace_back().fields) field = reader.text();
  }
  return descriptions;
}

size_t first_odd_member(Lane& lane, const Request& group) {
  std::vector<uint64_t> own;
  for (const Request& member : group.members) own.push_back(signature_of(member));
  const std::vector<uint64_t> all = lane.gather(own);
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i] != all[i % own.size()]) return i % own.size();
  }
  return 0;
}

}  // namespace

std::string explain_mismatch(Lane& lane, const Operation& operation) {
  const Request* odd = &operation.request;
  std::string label = operation.label();
  std::vector<Description> descriptions = gather_descriptions(lane, *odd);
  if (!odd->members.empty() && are_alike(descriptions)) {
    const size_t index = first_odd_member(lane, *odd);
    label = "tensor " + std::to_string(index) + " of " + label;
    odd = &odd->members.at(index);
    descriptions = gather_descriptions(lane, *odd);
  }
  std::vector<std::string> texts;
  for (const Description& each : descriptions) texts.push_back(each.text());
  if (are_alike(descriptions)) {
    const std::vector<std::string> details = lane.gather(fine_print(*odd));
    for (size_t rank = 0; rank < texts.size(); ++rank) texts[rank] += details[rank];
  }
  // A report of a stall has the call sites too, also of the ranks that wait for something else.
  const std::string sites =
      tabulate_by_rank(lane.topology(), lane.gather(operation.request.site.text()));
  return "ranks disagree on " + first_difference(descriptions) + label + ":" +
         tabulate_by_rank(lane.topology(), texts) +
         (operation.stall_report ? *operation.stall_report : titled("Called at", sites));
}

std::string tabulate_by_rank(const Topology& topology, const std::vector<std::string>& texts) {
  std::map<std::string_view, std::vector<int>> ranks_by_text;
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    if (!texts[rank].empty()) ranks_by_text[texts[rank]].push_back(static_cast<int>(rank));
  }
  std::vector<std::vector<int>> groups;
  for (auto& [text, ranks] : ranks_by_text) groups.push_back(std::move(ranks));
  std::sort(groups.begin(), groups.end());

  std::string table;
  for (size_t line = 0; line < std::min(groups.size(), kMostLines); ++line) {
    table += "\n  " + topology.list(groups[line]) + ": " + texts[groups[line].front()];
  }
  if (groups.size() > kMostLines) {
    table += "\n  and " + std::to_string(groups.size() - kMostLines) + " more variants";
  }
  return table;
}

std::string titled(const std::string& title, const std::string& table) {
  return table.empty() ? "" : "\n" + title + ":" + table;
}

}  // namespace perseus
