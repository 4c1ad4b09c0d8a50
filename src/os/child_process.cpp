#include "os/child_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace headrace::os {
namespace {

// Moved above 2, since a process with a closed standard stream would otherwise be given that number.
Descriptor own(int number) {
  const Descriptor original(number);
  Descriptor moved(original ? fcntl(number, F_DUPFD_CLOEXEC, 3) : -1);
  if (!moved) throw std::system_error(errno, std::generic_category());
  return moved;
}

}  // namespace

ChildProcess::ChildProcess(const std::vector<std::string>& command) : parent_(getpid()) {
  // A socket, because writing to a pipe whose reader has died would raise SIGPIPE in the host program.
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  socket_ = own(ends[0]);
  const Descriptor childs_end = own(ends[1]);
  complaints_ = own(memfd_create("stderr", MFD_CLOEXEC));

  std::vector<char*> arguments;
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, childs_end.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, childs_end.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, complaints_.get(), STDERR_FILENO);
  // In a group of its own, Ctrl-C does not reach it. It ends with its input, however this process ends.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawnp(&child_, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category());
}

ChildProcess::~ChildProcess() {
  // If someone else has waited for the child, its number may already be another process's.
  if (!is_ours() || waitpid(child_, nullptr, WNOHANG) != 0) return;
  kill(child_, SIGKILL);
  while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

bool ChildProcess::is_ours() const { return parent_ == getpid(); }

void ChildProcess::write(std::string_view text) {
  while (!text.empty()) {
    const ssize_t sent = send(socket_.get(), text.data(), text.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    if (sent > 0) text.remove_prefix(sent);
  }
}

std::optional<std::string> ChildProcess::read_line(int timeout_seconds) {
  size_t end;
  while ((end = received_.find('\n')) == received_.npos) {
    pollfd wait{.fd = socket_.get(), .events = POLLIN};
    char block[4096];
    ssize_t count = poll(&wait, 1, timeout_seconds * 1000);
    if (count > 0) count = recv(socket_.get(), block, sizeof(block), 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return std::nullopt;
    received_.append(block, count);
  }
  std::string line = received_.substr(0, end);
  received_.erase(0, end + 1);
  return line;
}

std::string ChildProcess::complaints() const {
  std::string text(300, '\0');
  text.resize(std::max<ssize_t>(pread(complaints_.get(), text.data(), text.size(), 0), 0));
  text.erase(text.find_last_not_of(" .\n") + 1);
  return text;
}

}  // namespace headrace::os
