/*
 * An rping server for trying `iwarp fuzz` on:
 *
 *     cc -o planted main.c server.c -lpthread
 *     ./planted 127.0.0.1:7174 [BUG,...]
 *     ./planted --list
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "bugs.h"

static void *serve(void *socket)
{
	iwarp_serve((intptr_t)socket);
	close((intptr_t)socket);
	return NULL;
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	socklen_t length = sizeof(address);
	unsigned short port;
	char host[16];

	if (argc == 2 && !strcmp(argv[1], "--list")) {
#define AS_LINE(id, name, finding, what) name "\t" finding "\t" what "\n"
		fputs(BUGS(AS_LINE), stdout);
		return 0;
	}
	if (argc < 2 || argc > 3 || sscanf(argv[1], "%15[0-9.]:%hu", host, &port) != 2 ||
	    !inet_aton(host, &address.sin_addr) || (argc == 3 && !plant(argv[2]))) {
		fprintf(stderr, "usage: %s ADDRESS:PORT [BUG,...], or --list\n", argv[0]);
		return 2;
	}
	address.sin_port = htons(port);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) ||
	    bind(listener, (struct sockaddr *)&address, length) || listen(listener, 1024) ||
	    getsockname(listener, (struct sockaddr *)&address, &length)) {
		perror("cannot listen");
		return 1;
	}
	printf("listening on %s:%d\n", host, ntohs(address.sin_port));
	fflush(stdout);
	for (;;) {
		pthread_t thread;
		intptr_t client = accept(listener, NULL, NULL);

		if (client < 0)
			continue;
		if (pthread_create(&thread, NULL, serve, (void *)client))
			close(client);
		else
			pthread_detach(thread);
	}
}
